"""How a family reaches the tensors of vLLM's draft module, without importing vLLM."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypedDict

from torch import Tensor

from graph_proposer.round.derived import Derived
from graph_proposer.round.operators.portable import Dense, Layer
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import LayerWeights

# Takes states [num_reqs, k, hidden], and the anchors and their positions [num_reqs, 1]. Returns drafts [num_reqs, k].
BlockSampler = Callable[[Tensor, Tensor, Tensor], Tensor]


class CommonWeights(TypedDict):
    """The fields of HeadWeights that all of vLLM's modules keep in the same place."""

    layers: Sequence[LayerWeights]
    embed_tokens: VocabShard
    lm_head: VocabShard
    d2t: Tensor | None
    eps: float
    num_heads: int
    head_dim: int
    cos_sin: Tensor
    interleaved_rotary: bool
    gated_attention: bool


class BlockSetUp(TypedDict):
    """How vLLM lays out and samples the block of a draft that proposes all its tokens in one pass."""

    mask_token_id: int
    causal: Sequence[bool]  # for each layer
    sample_from_anchor: bool
    input_embedding_scale: float | None  # the factor that the output of `embed_tokens` still needs
    sample: BlockSampler | None  # stock's own sampler, if drafts are probabilistic


class ModuleView(Protocol):
    """One rank's draft module. A path is a dotted name within it, such as "model.fc" or "config.hidden_size".

    Tensors are borrowed and never copied, so the round sees each weight update.
    """

    derived: Derived  # a tensor that is computed from a weight goes through this, or it would miss an update

    def has(self, path: str) -> bool:
        """Whether the path exists and leads to something other than None."""

    def flag(self, path: str) -> bool:
        """Returns False if the path does not exist."""

    def integer(self, path: str) -> int: ...

    def real(self, path: str) -> float: ...

    def children(self, path: str) -> list[str]:
        """Returns the paths of the modules in a list or a dictionary of modules."""

    def tensor(self, path: str) -> Tensor: ...

    def norm(self, path: str) -> Tensor:
        """Returns the factor [width] of an RMS norm."""

    def linear(self, path: str) -> Dense | Layer:
        """Returns the layer's tensors if they are plain, and otherwise a function that calls vLLM's layer."""

    def logits_addend(self, path: str) -> Dense | Layer:
        """Returns an unsharded layer whose output is added to the logits, with the rows that the output layer has."""

    def common_weights(self, lm_head: str = "lm_head") -> CommonWeights: ...

    def block_set_up(self) -> BlockSetUp: ...

    def call(self, path: str, x: Tensor) -> Tensor:
        """Calls one of the module's own methods. This is for the self-check, and never for the round."""
