"""Stock's graphs: their batch sizes, which of them a round replayed, and how a round goes without them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from graph_proposer.engine.patches import Patch
from graph_proposer.engine.ranks import sum_on_hosts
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
        self._is_bypassed = False
        self.buckets = []
        self.were_captured = False
        self.last_round_had_graph = False

    def planned_buckets(self) -> list[int]:
        return self._batch_sizes(lambda manager: Patch.PLANNED_GRAPHS.get(manager).get(CUDAGraphMode.FULL, ()))

    def target_buckets(self) -> list[int]:
        return list(self._speculator.vllm_config.compilation_config.decode_cudagraph_capture_request_sizes or ())

    def capture(self) -> None:
        if self._platform.stock_can_capture:
            self._capture()
        self.buckets = self._batch_sizes(lambda manager: manager.graphs)
        managers = graph_managers(self._speculator)
        self._captured = set(managers)
        self.were_captured |= any(manager.needs_capture() for manager in managers.values())
        for name, manager in managers.items():
            Patch.DISPATCH.set(partial(self._dispatch, name), manager)
            Patch.RUN_FULL_GRAPH.set(partial(self._run_full_graph, name), manager)
            Patch.RUN_PIECEWISE_GRAPH.set(partial(self._run_piecewise_graph, name), manager)

    def forget(self) -> None:
        self.buckets = []

    def start_round(self) -> None:
        self._replayed.clear()
        self._ran_piecewise = False
        self.last_round_had_graph = False

    def mode_of_last_round(self, num_drafts: int) -> StockMode:
        """A round is `full` only if all of it was."""
        needed = self._captured if num_drafts > 1 else self._captured - {_LATER_STEPS}
        if self._replayed and self._replayed >= needed:
            return "full"
        return "piecewise" if self._ran_piecewise else "eager"

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    def sum_over_ranks(self, values: NDArray[np.int64], *, across_data_parallel: bool) -> NDArray[np.int64]:
        return sum_on_hosts(values, across_data_parallel=across_data_parallel)

    def _batch_sizes(self, shapes_of: Callable[[Any], Iterable[Any]]) -> list[int]:
        if not self._platform.stock_has_graphs:
            return []
        sizes = {
            shape.num_tokens // (shape.uniform_token_count or manager.decode_query_len)
            for manager in graph_managers(self._speculator).values()
            for shape in shapes_of(manager)
        }
        return sorted(sizes - {0})

    def _dispatch(self, name: str, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        """Under data parallelism `num_tokens` is the padded count that the ranks have agreed, and it stays so."""
        shape = self._call_stocks(Patch.DISPATCH, name, num_reqs, num_tokens, *args, **kwargs)
        self.last_round_had_graph |= shape.cg_mode != CUDAGraphMode.NONE
        if not self._is_bypassed:
            return shape
        return BatchExecutionDescriptor(
            cg_mode=CUDAGraphMode.NONE,
            num_tokens=num_tokens,
            num_reqs=num_reqs,
            num_active_loras=shape.num_active_loras,
        )

    def _run_full_graph(self, name: str, *args: Any) -> Any:
        self._replayed.add(name)
        return self._call_stocks(Patch.RUN_FULL_GRAPH, name, *args)

    def _run_piecewise_graph(self, name: str, *args: Any) -> Any:
        self._ran_piecewise = True
        return self._call_stocks(Patch.RUN_PIECEWISE_GRAPH, name, *args)

    def _call_stocks(self, method: Patch, name: str, *args: Any, **kwargs: Any) -> Any:
        """The manager is looked up by name, since a method bound to it would keep it and its graphs alive."""
        manager = getattr(self._speculator, name)
        return method.get(type(manager))(manager, *args, **kwargs)
