"""vLLM's own speculator, with its own graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from graph_proposer.serving.drafters.base import Drafter
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.report.status import Status
from graph_proposer.serving.step import Step
from graph_proposer.engine.stock_graphs import StockGraphs


class Stock(NamedTuple):
    """The speculator as vLLM knows it: the owner of the draft's module and cache. The methods are stock's, not ours."""

    speculator: Any
    propose: Callable[..., Tensor]
    capture: Callable[[], None]

    def run(self, step: Step) -> Tensor:
        return self.propose(**step._asdict())

    def ingest(self, step: Step) -> None:
        """Only writes the draft's cache."""
        self.run(step._replace(num_speculative_tokens=0))


class StockDrafter(Drafter):
    """Counts each round, with no launch and no wait."""

    def __init__(self, stock: Stock, platform: Platform, status: Status) -> None:
        self.stock, self._platform, self._status = stock, platform, status
        self.graphs = StockGraphs(stock.speculator)

    @property
    def buckets(self) -> list[int]:
        """The batch sizes at which stock has a graph that is faster than our eager round."""
        return self.graphs.buckets if self._platform.stock_has_graphs else []

    def planned_buckets(self) -> list[int]:
        return self.graphs.planned_buckets() if self._platform.stock_has_graphs else []

    def capture(self) -> None:
        self.stock.capture()
        self.graphs.note_capture()

    def forget_graphs(self) -> None:
        self.graphs.buckets = []

    def take_over(self) -> None:
        """After vLLM's capture. One now would write over the inputs of the step that is under way."""
        if self._platform.stock_has_graphs and not self.graphs.buckets:
            self._status.stock_without_graphs()

    def propose(self, step: Step) -> Tensor:
        if step.dummy_run:
            return self.stock.run(step)
        speculator, inputs, wanted = self.stock.speculator, step.input_batch, step.num_speculative_tokens
        self.graphs.start_round()
        drafts = self.stock.run(step)
        mode = self.graphs.mode_of_round(speculator.num_speculative_steps if wanted is None else wanted)
        self._status.counts.stock_round(mode)
        states = getattr(speculator, "hidden_states", None)  # its first rows are what the last step took
        if states is not None and inputs.has_prefill and wanted:
            self._status.overflow.look_at(states[: inputs.num_reqs])
        return drafts
