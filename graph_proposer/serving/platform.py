"""How a device builds and captures the round. `engine/platforms/` extends this class for each device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from graph_proposer.capture.backend import Backend, create_backend
from graph_proposer.round.devices import device_of, operators_for
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.ranks import RankGroup
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.serving.settings import Settings

PORTABLE_KERNELS: dict[str, Callable[[], Operators]] = {"plain torch": Operators}


class Platform(ABC):
    """Every list of parts is in the order that the self-check tries them."""

    maps_cache_before_capture = True  # otherwise the self-check can use only the null block
    needs_its_kernels = False  # whether the round is slower than stock's on any but the first of `kernels`
    stock_can_capture = True  # otherwise vLLM never asks its own speculators to, and they may fail if we do
    takes_draft_lengths = False  # whether the scheduler waits for each round, and can be told a length for each request
    stock_ignores_rejections = False  # whether stock's steps after the first also attend to rejected positions

    def __init__(self, settings: Settings, ranks: RankGroup, peers: RankGroup) -> None:
        self.settings = settings
        self.ranks = ranks  # those that share the draft's weights
        self.peers = peers  # those that set up together and take the same steps down
        self.device = device_of(settings.device_type)
        self.stock_has_graphs = self.device.is_accelerator  # real ones, which are faster than our eager round

    @property
    def needs_its_graphs(self) -> bool:
        """Whether our round, once it has lost its graphs, may be slower than stock's."""
        return self.stock_has_graphs

    def kernels(self) -> dict[str, Callable[[], Operators]]:
        """Returns the sets of operators, by the name that a step down gives them."""
        own = partial(operators_for, self.backend_of_kernels, self.settings.options.quantization)
        return PORTABLE_KERNELS if type(own()) is Operators else {"the device's kernels": own} | PORTABLE_KERNELS

    @property
    def backend_of_kernels(self) -> str:
        """On a CPU with neither graphs nor int8, plain torch is used, since it needs no compiler."""
        settings = self.settings
        is_plain = settings.no_graphs and not settings.options.quantization and not self.device.is_accelerator
        return "eager" if is_plain else settings.backend

    def prepare_backends(self, *, calls_layers_whole: bool) -> StepDown | None:
        """Is called as the weights load, before vLLM compiles anything. A step down here may change `kernels`."""
        return None

    def backends(self) -> Sequence[str]:
        return [self.settings.backend]

    def why_no_graph_holds(self, num_tokens: int) -> str | None:
        """Returns a reason if no graph can run the draft on that many tokens. Stock has no such graph either."""
        return None

    def create_backend(self, name: str) -> Backend:
        return create_backend(name)

    def capturing(self, backend: str) -> AbstractContextManager[object]:
        """Is entered around the capture of one bucket."""
        return nullcontext()

    def note_who_drafts(self, *, is_our_round: bool) -> None:
        """Is called whenever our round starts to read a cache, and when it hands over to stock."""
        return None

    @abstractmethod
    def used_memory(self) -> int: ...
