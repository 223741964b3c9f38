"""graph-proposer's side of a vLLM worker. `engine/speculator.py` passes vLLM's calls on to this class."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.round.counts import Counts
from graph_proposer.serving.control.rounds import ControlRounds
from graph_proposer.serving.lifecycle import Lifecycle
from graph_proposer.serving.lookup.drafter import Lookup
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.report.advice import AcceptanceWatch, advise_on_enforce_eager
from graph_proposer.serving.report.status import Status
from graph_proposer.serving.route import Drafter, route
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.setup import Setup
from graph_proposer.serving.states import HandedOver
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import NewRequest, StockDraft


class Proposer:
    def __init__(self, settings: Settings, stock: StockDraft, platform: Platform, counts: Counts) -> None:
        self.is_first_rank = platform.ranks.rank == 0  # every rank does the same, so only the first reports
        self.stock = stock
        self.counts = counts
        self.status = Status(settings, counts, stock.device, is_first_rank=self.is_first_rank)
        self.setup = Setup(settings, stock, platform, self.status)
        self.lifecycle = Lifecycle(self.setup, stock)
        self.acceptance = AcceptanceWatch(settings.max_num_reqs, stock.device) if self.is_first_rank else None
        shortest_match = settings.options.lookup
        self.lookup = Lookup(shortest_match, settings, stock, counts) if shortest_match else None
        self.control = ControlRounds(settings, stock, counts, is_first_rank=self.is_first_rank)
        self._takes_draft_lengths = platform.takes_draft_lengths
        self._has_new_cache = False

    def load(self) -> None:
        """Call it once stock has loaded the draft's weights."""
        self.status.show_settings()  # not earlier: vllm-ascend builds two speculators, and loads only one
        self.lifecycle.load()
        if isinstance(self.lifecycle.state, HandedOver):
            self.control.note_hand_over_at_load()
        if self.lookup and (step_down := self.lookup.load(gives_lengths=self._takes_draft_lengths)):
            self.setup.step_down_for_good(step_down)
        if self.is_first_rank:
            advise_on_enforce_eager(self.setup.settings)
        self.status.show(self.lifecycle.state)

    def forget_cache(self) -> None:
        self._has_new_cache = True
        self.lifecycle.forget_cache()

    def capture(self) -> None:
        self.lifecycle.capture()
        self.status.show(self.lifecycle.state)
        if self._has_new_cache:  # on CUDA, vLLM has warmed up once more to size that cache, and has not said so
            self._has_new_cache = False
            self.end_warm_up()

    def end_warm_up(self) -> None:
        self.setup.live_check.reset()
        self.control.reset()
        self.forget_history()

    def forget_history(self) -> None:
        if self.lookup:
            self.lookup.forget()

    def add_request(self, request: NewRequest) -> None:
        self.control.add_request(request.slot)
        if self.lookup:
            self.lookup.add_request(request)

    def requests_finished(self, slots: Mapping[str, int | None]) -> None:
        """Takes each request's slot by its id. A request that ends while it is preempted has none."""
        if self.lookup:
            self.lookup.requests_finished(slots)

    def observe_verification(self, verified_drafts: NDArray[np.bool_], num_sampled: Tensor) -> None:
        """Both are [num_reqs]: whether the step verified drafts of a request, and how many tokens it gave that one."""
        if self.acceptance:
            self.acceptance.observe(verified_drafts, num_sampled)

    def propose(self, step: TargetStep) -> Tensor:
        """Returns [num_reqs, k] tokens of the target's vocabulary, and brings the draft's cache up to date."""
        self.status.log_if_due()
        drafts = self._draft(step)
        self.status.show(self.lifecycle.state)
        replaced = None
        if self.lookup and not step.is_dummy:
            drafts, replaced = self.lookup.improve(step, drafts)
        self.control.finish_round(step, replaced)
        return drafts

    def shut_down(self) -> None:
        self.lifecycle.shut_down()
        self.status.show(self.lifecycle.state)

    def _draft(self, step: TargetStep) -> Tensor:
        state = self.lifecycle.prepare(step)
        if isinstance(self.lifecycle.state, HandedOver):
            with self.control.start_round(step, self.lifecycle.changes):
                return self._draft_with_stock(step)
        if state is None:
            return self._draft_with_stock(step)
        demand = state.drafter.demand(step)
        our_buckets = state.drafter.dispatcher.buckets_for(demand.num_drafts)
        if route(demand, our_buckets, self.stock.graphs.buckets) is not Drafter.STOCK:
            return self.setup.live_check.propose(state, step, self._draft_with_stock)
        if demand.needs_stock and not step.is_dummy:
            self.counts.fallback(demand.needs_stock)
        return self._draft_with_stock(step)

    def _draft_with_stock(self, step: TargetStep) -> Tensor:
        drafts = self.stock.propose(step)
        if not step.is_dummy:
            self.counts.stock_round(self.stock.graphs.mode_of_last_round(step.num_drafts))
            if step.has_prefill and step.num_drafts and (states := self.stock.last_states(step)) is not None:
                self.status.overflow.look_at(states)
        return drafts
