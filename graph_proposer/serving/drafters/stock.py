"""vLLM's own speculator, with its own graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from graph_proposer.ranks import RankGroup
from graph_proposer.serving.drafters.base import Drafter
from graph_proposer.serving.frontend.options import Options
from graph_proposer.serving.platforms.base import Platform
from graph_proposer.serving.status import Status
from graph_proposer.serving.step import Step
from graph_proposer.serving.watch.audit import StockAudit
from graph_proposer.serving.watch.graphs import Passes, StockGraphs
from graph_proposer.serving.watch.rewind import rewind_obstacle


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
    """Counts each round, and audits the graphs. A round that is not audited gets no launch and no wait from that."""

    def __init__(self, stock: Stock, options: Options, platform: Platform, ranks: RankGroup, status: Status) -> None:
        self.stock, self._options, self._platform, self._ranks, self._status = stock, options, platform, ranks, status
        self._audit: StockAudit | None = None
        self._graphs, self._is_new = StockGraphs(stock.speculator), True

    def capture(self) -> None:
        self.stock.capture()
        self._graphs, self._is_new = StockGraphs(self.stock.speculator, self._graphs.retired), True

    def take_over(self) -> None:
        """After vLLM's capture. One now would write over the inputs of the step that is under way."""
        if self._platform.stock_has_graphs and not self._graphs.exist:
            self._status.stock_without_graphs()

    def audit_anew(self) -> None:
        if self._audit:
            self._audit.start_over()

    def propose(self, step: Step) -> Tensor:
        if step.dummy_run:
            return self.stock.run(step)
        speculator, inputs, wanted = self.stock.speculator, step.input_batch, step.num_speculative_tokens
        passes = Passes(speculator.num_speculative_steps if wanted is None else wanted)
        if self._is_new:  # not at the capture, since stock also has graphs when it only ingests prompts for us
            self._is_new, self._audit = False, self._create_audit()
        if self._audit:
            drafts = self._audit.propose(step, passes)
        else:
            with self._graphs.noting(passes):
                drafts = self.stock.run(step)
        self._status.counts.stock_round(self._graphs.mode(passes))
        states = getattr(speculator, "hidden_states", None)  # its first rows are what the last step took
        if states is not None and inputs.has_prefill and wanted:
            self._status.overflow.look_at(states[: inputs.num_reqs])
        return drafts

    def _create_audit(self) -> StockAudit | None:
        if not self._graphs.exist:
            return None
        obstacle = rewind_obstacle(self._platform)
        self._status.watching_stock(obstacle)
        if obstacle:
            return None
        return StockAudit(
            self._platform, self.stock.run, self._graphs, self._options.audit, self._ranks, self._status.counts
        )
