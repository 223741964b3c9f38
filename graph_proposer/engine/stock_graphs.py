"""Stock's graphs: their batch sizes, and which of them a round replayed. All of this is known to the host."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from graph_proposer.engine.patches import Patch
from graph_proposer.round.counts import StockMode
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.stock import StockGraphs

# A draft that takes one step a token has a manager for its first step, and this one for the others.
_LATER_STEPS = "decode_cudagraph_manager"


def graph_managers(speculator: Any) -> dict[str, Any]:
    """Returns them by attribute. Do not keep one: vLLM drops those of its memory profile to free their graphs."""
    return {name: each for name, each in vars(speculator).items() if isinstance(each, CudaGraphManager)}


class VllmGraphs(StockGraphs):
    def __init__(self, speculator: Any, platform: Platform, capture: Callable[[], None]) -> None:
        self._speculator = speculator
        self._platform = platform
        self._capture = capture
        self._captured: set[str] = set()  # the managers, by attribute
        self._replayed: set[str] = set()  # those that have replayed a full graph in this round
        self._ran_piecewise = False
        self.buckets = []

    def planned_buckets(self) -> list[int]:
        return self._batch_sizes(lambda manager: Patch.PLANNED_GRAPHS.get(manager).get(CUDAGraphMode.FULL, ()))

    def target_buckets(self) -> list[int]:
        return list(self._speculator.vllm_config.compilation_config.decode_cudagraph_capture_request_sizes or ())

    def capture(self) -> None:
        self._capture()
        self.buckets = self._batch_sizes(lambda manager: manager.graphs)
        managers = graph_managers(self._speculator)
        self._captured = set(managers)
        for name, manager in managers.items():
            Patch.RUN_FULL_GRAPH.set(partial(self._run_full_graph, name), manager)
            Patch.RUN_PIECEWISE_GRAPH.set(partial(self._run_piecewise_graph, name), manager)

    def forget(self) -> None:
        self.buckets = []

    def start_round(self) -> None:
        self._replayed.clear()
        self._ran_piecewise = False

    def mode_of_last_round(self, num_drafts: int) -> StockMode:
        """A round is `full` only if all of it was."""
        needed = self._captured if num_drafts > 1 else self._captured - {_LATER_STEPS}
        if self._replayed and self._replayed >= needed:
            return "full"
        return "piecewise" if self._ran_piecewise else "eager"

    def _batch_sizes(self, shapes_of: Callable[[Any], Iterable[Any]]) -> list[int]:
        if not self._platform.stock_has_graphs:
            return []
        sizes = {
            shape.num_tokens // (shape.uniform_token_count or manager.decode_query_len)
            for manager in graph_managers(self._speculator).values()
            for shape in shapes_of(manager)
        }
        return sorted(sizes - {0})

    def _run_full_graph(self, name: str, *args: Any) -> Any:
        self._replayed.add(name)
        return self._call_stocks(Patch.RUN_FULL_GRAPH, name, *args)

    def _run_piecewise_graph(self, name: str, *args: Any) -> Any:
        self._ran_piecewise = True
        return self._call_stocks(Patch.RUN_PIECEWISE_GRAPH, name, *args)

    def _call_stocks(self, method: Patch, name: str, *args: Any) -> Any:
        """The manager is looked up by name, since a method bound to it would keep it and its graphs alive."""
        manager = getattr(self._speculator, name)
        return method.get(type(manager))(manager, *args)
