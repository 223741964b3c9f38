"""What the rest of serving/ asks of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from graph_proposer.round.attention.reader import Reader
    from graph_proposer.capture.backend import Backend
    from graph_proposer.round.devices import Device
    from graph_proposer.round.operators.portable import Operators
    from graph_proposer.round.ranks import RankGroup
    from graph_proposer.selfcheck.fallback_order import StepDown
    from graph_proposer.serving.options import Options
    from graph_proposer.engine.draft.module import LoadedDraft


class Platform(Protocol):
    """Every list of parts is in the order that the self-check tries them."""

    speculator: Any
    device: Device
    backend: str  # the one that was asked for
    maps_cache_before_capture: bool  # otherwise the self-check can use the null block alone
    stock_has_graphs: bool  # real ones, which are faster than our round is without any
    stock_stands_by: bool  # it captures them beside ours, since vLLM cannot once it serves
    needs_its_kernels: bool  # on any but the first of `kernels`, the round is slower than stock

    def __init__(self, speculator: Any, options: Options, ranks: RankGroup) -> None: ...

    # Who drafts.

    @staticmethod
    def stock_speculator(name: str) -> type:
        """The class that runs on this platform in place of vLLM's class of that name."""

    def reason_in_settings(self) -> str | None:
        """For a hand-over, beside those in handover.py."""

    def reason_in_draft(self, draft: LoadedDraft) -> str | None: ...

    # The parts of a round.

    def is_matrix(self, layer: Any) -> bool:
        """Whether a layer's weight is an ordinary matrix, which may be sliced. Any other layer is called whole."""

    def whole(self, function: Callable[..., Tensor], trailing: tuple[int, ...], like: Tensor) -> Callable[..., Tensor]:
        """`function` as a graph can hold it. Its result has two leading dimensions and then `trailing`."""

    def kernels(self) -> dict[str, Callable[[], Operators]]:
        """By the name that a step down gives them."""

    def readers(self, attention: Any) -> Sequence[Reader]:
        """The readers of one attention layer's cache. The list is empty if its layout is unknown."""

    def peak_bytes(self, draft: LoadedDraft) -> int:
        """The memory to set aside for a round. vLLM's profile runs stock's pass, and so misses what we gather."""

    # Its graphs.

    def prepare_backends(self, *, calls_layers_whole: bool) -> StepDown | None:
        """Called at load if graphs are wanted, before vLLM compiles anything. A step down may change `kernels`."""

    def backends(self) -> Sequence[str]: ...

    def bucket_obstacle(self, num_reqs: int) -> str | None:
        """Why no graph of that size can work, for stock either. Leaving it out is no step down."""

    def when_graphs_are_released(self, release: Callable[[], None]) -> None:
        """For a platform that drops all graphs at times. Called whenever stock has made its graph managers."""

    def create_backend(self, name: str) -> Backend: ...

    def capturing(self, backend: str) -> AbstractContextManager[object]:
        """Around the capture of one bucket."""

    def used_memory(self) -> int: ...

    # Each step.

    def drafting(self) -> AbstractContextManager[object]:
        """Around all work of the draft's."""

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        """[num_reqs]: positions before this step's. They must be exact if a reader masks by them."""

    def connector_hooks(self, attentions: Sequence[Any], attn_metadata: dict[str, Any]) -> AbstractContextManager[None]:
        """The calls to a KV connector that the platform's attention layer makes around its work."""
