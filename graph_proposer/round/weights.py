"""One rank's tensors, borrowed from whoever loaded them. A layer that is not plain tensors is a callable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass

import torch
from torch import Tensor

from graph_proposer.round.operators.portable import Dense, Layer
from graph_proposer.round.sharding import VocabShard


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    """A pre-norm decoder layer."""

    input_layernorm: Tensor | None
    qkv_proj: Dense | Layer
    o_proj: Dense | Layer
    post_attention_layernorm: Tensor
    gate_up_proj: Dense | Layer | None = None
    down_proj: Dense | Layer | None = None
    experts: Layer | None = None  # replaces the two above, and does its own sum across the ranks
    q_norm: Tensor | None = None  # [head_dim], as is k_norm
    k_norm: Tensor | None = None
    sliding_window: int | None = None  # how many positions a query sees, its own included


@dataclass(frozen=True, kw_only=True)
class HeadWeights:
    """The weights that every family has."""

    layers: Sequence[LayerWeights]
    embed_tokens: VocabShard
    norm: Tensor | None  # the final norm
    lm_head: VocabShard
    d2t: Tensor | None = None  # [draft_vocab] offsets, not ids; None for a full vocabulary
    states_width: int  # the width of the target's states side by side; 0 if the draft takes none

    # The same in every layer.
    eps: float
    num_heads: int
    cos_sin: Tensor  # [positions, rotary_dim]
    head_dim: int | None = None  # if it is not the table's width
    interleaved_rotary: bool = False
    gated_attention: bool = False  # each head's query is followed by as many gates

    @property
    def dtype(self) -> torch.dtype:
        """The type of the draft's activations."""
        return self.cos_sin.dtype

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the draft can be fed."""
        return self.embed_tokens.total or self.embed_tokens.size

    @property
    def calls_layers_whole(self) -> bool:
        """Whether any layer is a callable. A compiler cannot be trusted to see all that one does."""
        return any(map(callable, _leaves(self)))


def _leaves(node: object) -> Iterator[object]:
    if is_dataclass(node):
        node = list(vars(node).values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _leaves(child)
    else:
        yield node
