"""What the proposer needs from vLLM's stock speculator, which loads the draft, owns its cache and can always draft."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.families.family import Architecture
from graph_proposer.families.view import ModuleView
from graph_proposer.reasons import HandOver
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.batch import Batch
from graph_proposer.round.counts import StockMode
from graph_proposer.round.derived import Derived
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.picks import Picks
from graph_proposer.selfcheck.reference import Reference
from graph_proposer.serving.step import TargetStep


class DraftCache(Protocol):
    """The draft's KV cache and block table, which vLLM allocated."""

    readers: Sequence[Sequence[Reader]]  # the choices, best first. Each has one reader for each layer
    max_blocks: int  # the width of the block table
    cache_groups: Sequence[int]  # for each layer, which of a batch's block tables it reads

    def batch(self, step: TargetStep, *, with_states: bool) -> Batch: ...

    def connector_hooks(self, step: TargetStep) -> AbstractContextManager[None]:
        """Makes the calls to a KV connector that vLLM's attention layers would make around their work."""

    def has_moved(self) -> bool: ...


class Sampler(Picks, Protocol):
    """Stock's own sampler, which also stores logits or confidences for the verifier."""

    def take_requests(self, step: TargetStep) -> None:
        """Call it before each round, so that the sampler has that step's slots, temperatures and seeds."""

    def sample(self, states: Tensor, positions: Tensor, step: int) -> Tensor: ...


class DraftModule(Protocol):
    """A loaded draft that one of our families knows."""

    architecture: Architecture[HeadWeights]
    is_quantized: bool

    def view(self, derived: Derived) -> ModuleView: ...

    def reference(self) -> Reference: ...

    def sampler(self) -> Sampler | None:
        """Returns None if drafts are greedy, and vLLM wants no confidences."""

    def open_cache(self) -> DraftCache | HandOver: ...

    def peak_bytes(self) -> int:
        """Returns the memory that our round needs beyond stock's pass, which is all that vLLM's profile runs."""

    def addresses(self) -> list[int]:
        """Returns the address of every tensor of the module. A graph also reads the layers that it calls whole."""


class StockGraphs(Protocol):
    buckets: Sequence[int]  # the batch sizes at which stock has a graph now, if that beats our eager round
    were_captured: bool  # whether stock has ever captured one. It is the same on every rank
    last_round_had_graph: bool  # whether any pass of it had one, even if that was bypassed

    def planned_buckets(self) -> list[int]:
        """Returns what `buckets` would be after a capture."""

    def target_buckets(self) -> list[int]:
        """Returns the batch sizes at which the target decodes in a graph."""

    def capture(self) -> None: ...

    def forget(self) -> None:
        """Call it when vLLM has dropped them."""

    def mode_of_last_round(self, num_drafts: int) -> StockMode: ...

    def bypassed(self) -> AbstractContextManager[None]:
        """Within it stock drafts eagerly, as it does for a batch that fits no graph."""

    def sum_over_ranks(self, values: NDArray[np.int64], *, across_data_parallel: bool) -> NDArray[np.int64]:
        """Returns the sum over the ranks that replay the graphs together. Only their hosts take part."""


class Texts(NamedTuple):
    """Every request's tokens, by its slot. vLLM appends a step's tokens on the device, just before `propose`."""

    tokens: Tensor  # [slots, max_model_len] int32
    lengths: Tensor  # [slots]
    vocab_size: int
    has_placeholders: bool  # whether some tokens may only hold the place of an image or an embedding


class NewRequest(NamedTuple):
    id: str
    slot: int
    is_resumed: bool  # whether it comes back from a preemption, with a part of its answer
    prompt_length: int
    max_length: int  # of its prompt and answer together
    history_scope: object  # as the client gave it. It must never reach a log or a label
    find_placeholders: Callable[[], NDArray[np.int8]]  # returns [prompt length], with 1 at each placeholder


class StepRequests(NamedTuple):
    """The requests of one step."""

    slots: Tensor  # [num_reqs]
    slots_on_host: NDArray[np.intp]
    num_sampled: Tensor  # [num_reqs]: the accepted drafts plus one, or 0 in an unfinished prefill
    num_rejected: Tensor  # [num_reqs]
    verified_drafts: NDArray[np.bool_]  # [num_reqs]: whether the step verified drafts of that request
    temperature: Tensor  # [slots]
    max_lengths: NDArray[np.int32]  # [num_reqs]: a bound on each text's length, which the host has without waiting


class StoredLogits(NamedTuple):
    """What the verifier takes probabilistic drafts to be samples from."""

    values: Tensor  # [rows, k, vocab]
    rows: Tensor | None  # [slots]: each request's row, or -1 if another rank has it. None if the slot is the row
    may_be_replaced: bool  # False if the columns that the head writes must stay as they are


class Confidences(NamedTuple):
    """By these, adaptive verification chooses how many of each request's drafts to verify."""

    values: Tensor  # [max_num_reqs, k] float32, by row: the chance that a draft is accepted if all before it are
    are_trained: bool  # whether the head's come from a layer that was trained to give them


class StockDraft(Protocol):
    device: torch.device
    graphs: StockGraphs
    texts: Texts

    @property
    def max_model_len(self) -> int:
        """vLLM may lower it once it has sized the cache."""

    @property
    def takes_media(self) -> bool:
        """Whether a step may hold embeddings of images or audio."""

    def module(self) -> DraftModule | HandOver:
        """Call it once the weights have loaded."""

    def take_weight_change(self) -> bool:
        """Whether weights were loaded into the draft or the target since this last said so."""

    def propose(self, step: TargetStep) -> Tensor:
        """Returns [num_reqs, head_steps] tokens of the target's vocabulary, and brings the draft's cache up to date."""

    def ingest(self, step: TargetStep) -> None:
        """Only brings the draft's cache up to date."""

    def idle(self, step: TargetStep) -> Tensor:
        """Returns drafts for a dummy step, which nobody reads. Until the next real step, a sampler stores nothing."""

    def last_states(self, step: TargetStep) -> Tensor | None:
        """Returns the states [num_reqs, hidden] that stock's last round fed back, if its draft feeds any back."""

    def requests_of(self, step: TargetStep) -> StepRequests: ...

    def stored_logits(self) -> StoredLogits | None: ...

    def confidences(self) -> Confidences | None:
        """Returns None unless verification is adaptive. Call it once the weights have loaded."""

    def copy_to_device(self, values: NDArray[np.integer], out: Tensor) -> None:
        """Copies `values` into `out`, without waiting for the device."""

    def syncing(self) -> AbstractContextManager[object]:
        """Tells vLLM's watchdog that waiting for the device is meant."""
