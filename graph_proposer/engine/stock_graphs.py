"""Stock's graphs: their batch sizes, and which of them a round replayed. All of this is known to the host."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from graph_proposer.round.counts import StockMode

_LATER_STEPS = "decode_cudagraph_manager"


class StockGraphs:
    def __init__(self, speculator: Any) -> None:
        self._speculator = speculator
        self._replayed: set[str] = set()
        self._ran_piecewise = False
        self.buckets: list[int] = []  # the batch sizes that have a graph now

    def planned_buckets(self) -> list[int]:
        """Returns the batch sizes that a capture would give a graph."""
        return self._batch_sizes(lambda manager: manager._capture_descs.get(CUDAGraphMode.FULL, ()))

    def note_capture(self) -> None:
        """Call it after each of stock's captures."""
        self.buckets = self._batch_sizes(lambda manager: manager.graphs)
        for name, manager in self._managers().items():
            manager.run_fullgraph = partial(self._run_fullgraph, name)
            manager.run_pw_graph = partial(self._run_pw_graph, name)

    def start_round(self) -> None:
        self._replayed.clear()
        self._ran_piecewise = False

    def mode_of_round(self, num_drafts: int) -> StockMode:
        """A round is `full` only if all of it was."""
        needed = {name for name in self._managers() if name != _LATER_STEPS or num_drafts > 1}
        if self._replayed and self._replayed >= needed:
            return "full"
        return "piecewise" if self._ran_piecewise else "eager"

    def _managers(self) -> dict[str, Any]:
        """They are never kept, because vLLM drops the managers of its memory profile to free their graphs."""
        return {name: each for name, each in vars(self._speculator).items() if isinstance(each, CudaGraphManager)}

    def _batch_sizes(self, shapes_of: Callable[[Any], Iterable[Any]]) -> list[int]:
        sizes = {
            shape.num_tokens // (shape.uniform_token_count or manager.decode_query_len)
            for manager in self._managers().values()
            for shape in shapes_of(manager)
        }
        return sorted(sizes - {0})

    def _run_fullgraph(self, name: str, shape: Any) -> Any:
        self._replayed.add(name)
        manager = getattr(self._speculator, name)
        return type(manager).run_fullgraph(manager, shape)

    def _run_pw_graph(self, name: str, *args: Any) -> Any:
        self._ran_piecewise = True
        manager = getattr(self._speculator, name)
        return type(manager).run_pw_graph(manager, *args)
