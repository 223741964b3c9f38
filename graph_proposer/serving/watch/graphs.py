"""Stock's graphs: which of them a round replayed, and which it may not. All of this is known to the host."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from graph_proposer.counts import StockMode

_LATER_STEPS = "decode_cudagraph_manager"


class Graph(NamedTuple):
    manager: str  # the speculator's attribute
    shape: BatchExecutionDescriptor

    def __str__(self) -> str:
        steps = {"prefill_cudagraph_manager": "the first step", _LATER_STEPS: "the later steps"}
        return f"{steps.get(self.manager, 'all steps')} at size {self.shape.num_tokens}"


@dataclass
class Passes:
    """What one round did."""

    num_drafts: int = 0
    # Is told which graphs lie ahead, before the first step runs. Not if that is piecewise, which is never audited.
    before: Callable[[list[Graph]], None] | None = None
    only: Collection[Graph] | None = None  # any other graph gives way to eager
    chosen: dict[str, Graph] = field(default_factory=dict)  # vLLM may still overrule a choice
    replayed: set[str] = field(default_factory=set)
    is_piecewise: bool = False

    @property
    def graphs(self) -> list[Graph]:
        return [graph for manager, graph in self.chosen.items() if manager in self.replayed]


class StockGraphs:
    def __init__(self, speculator: Any, retired: Collection[Graph] = ()) -> None:
        """Make one after each capture. It takes the place of the last, whose retired graphs stay retired."""
        managers = {name: each for name, each in vars(speculator).items() if isinstance(each, CudaGraphManager)}
        # Their names alone: vLLM drops the managers of its memory profile to free their graphs.
        self._speculator, self._managers, self._passes = speculator, set(managers), Passes()
        self.exist = any(manager.graphs for manager in managers.values())
        self.retired = set(retired)
        for name, manager in managers.items():
            manager.dispatch = partial(self._dispatch, name)
            manager.run_fullgraph = partial(self._run_fullgraph, name)
            manager.run_pw_graph = partial(self._run_pw_graph, name)

    @contextmanager
    def noting(self, passes: Passes) -> Iterator[None]:
        self._passes = passes
        try:
            yield
        finally:
            self._passes = Passes()

    def mode(self, passes: Passes) -> StockMode:
        """A round is `full` only if all of it was."""
        if passes.replayed and passes.replayed >= self._needed(passes.num_drafts):
            return "full"
        return "piecewise" if passes.is_piecewise else "eager"

    def _dispatch(self, name: str, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        passes, shape = self._passes, self._shape(name, num_reqs, num_tokens, *args, **kwargs)
        is_first = not passes.chosen
        passes.chosen[name] = Graph(name, shape)
        if is_first and passes.before and shape.cg_mode != CUDAGraphMode.PIECEWISE:
            ahead = [Graph(name, shape)]
            if _LATER_STEPS in self._needed(passes.num_drafts):
                ahead.append(Graph(_LATER_STEPS, self._shape(_LATER_STEPS, num_reqs, num_reqs, 1, 0)))
            passes.before([graph for graph in ahead if graph.shape.cg_mode == CUDAGraphMode.FULL])
        return shape

    def _shape(self, name: str, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        graph = Graph(name, self._stocks(name, "dispatch")(num_reqs, num_tokens, *args, **kwargs))
        only = self._passes.only
        is_barred = graph in self.retired or (only is not None and graph not in only)
        return BatchExecutionDescriptor(CUDAGraphMode.NONE, num_tokens, num_reqs) if is_barred else graph.shape

    def _needed(self, num_drafts: int) -> set[str]:
        return {name for name in self._managers if name != _LATER_STEPS or num_drafts > 1}

    def _run_fullgraph(self, name: str, shape: Any) -> Any:
        self._passes.replayed.add(name)
        return self._stocks(name, "run_fullgraph")(shape)

    def _run_pw_graph(self, name: str, *args: Any) -> Any:
        self._passes.is_piecewise = True
        return self._stocks(name, "run_pw_graph")(*args)

    def _stocks(self, name: str, method: str) -> Callable[..., Any]:
        manager = getattr(self._speculator, name)
        return partial(getattr(type(manager), method), manager)
