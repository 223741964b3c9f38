"""Decides on which real steps our round is held to stock, and what follows from a difference.

Checks come in series. During one, stock drafts every step and our round writes nothing. So a round that is wrong from
the start leaves nothing in the cache, and the contexts that it is checked on are stock's own.

Ranks that draft together run both passes together. So whether a step is checked depends only on what all of them know:
the step's agreed shape, the number of steps so far, and the results of votes.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from graph_proposer.round.counts import Counts
from graph_proposer.selfcheck.real_step import Finding, StepComparison
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.states import Bound, Drafting
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import StockDraft

logger = logging.getLogger("vllm.graph_proposer")

FIRST_CHECKS = 4  # at start-up, at the first batch of several requests, and after a weight update
# A step that differs adds a doubt, one that agrees takes one away, and a series goes on while any is left.
# If as many as 15% of a sound round's steps differed by chance, about one series in a billion would reach this limit.
MAX_DOUBTS = 12
MAX_CHECKS = 64  # of a series, even if none of them could be judged
# Steps that cannot be checked, and that stock drafts during a series. Some servers never only decode, and stock may
# have no graphs, so our round takes such steps after that.
MAX_OTHER_STEPS = 64
VOTE_EVERY = 32  # steps. Data-parallel ranks that draft together then ask whether any of them has had an update


@dataclass
class Series:
    wanted: int  # checks that could be judged
    checks: int = 0
    other_steps: int = 0
    doubts: int = 0  # this rank's own. Pooled, the chance differences of many ranks would add up


class LiveCheck:
    def __init__(self, stock: StockDraft, platform: Platform, counts: Counts) -> None:
        self._stock = stock
        self._platform = platform
        self._counts = counts
        self.has_failed = False
        self.has_doubted = False  # on any rank, ever. vLLM's warm-up counts, since it comes before the capture

        self.series: Series | None = None  # the one that is under way
        self._steps = 0
        self._decode_steps = 0
        self._has_seen_a_batch = False
        self._has_unshared_update = False

    def reset(self) -> None:
        """For a new round, and for the end of vLLM's warm-up. Ranks that draft together call it together."""
        self.has_failed = False
        self._steps = 0
        self._decode_steps = 0
        self._has_seen_a_batch = False
        self.begin()

    def begin(self) -> None:
        self.series = Series(wanted=FIRST_CHECKS)

    def note_update(self) -> None:
        if self._platform.settings.drafts_in_lockstep:  # such ranks may hear of an update in different steps
            self._has_unshared_update = True
        else:
            self.begin()

    def propose(
        self, state: Bound | Drafting, step: TargetStep, draft_with_stock: Callable[[TargetStep], Tensor]
    ) -> Tensor:
        """Drafts a step that was routed to our round."""
        drafter = state.drafter
        if step.is_dummy and not self._platform.settings.drafts_in_lockstep:
            return drafter.propose(step)
        only_decodes = drafter.only_decodes(step)
        self._begin_if_due(state, step, only_decodes=only_decodes)
        series = self.series
        if series is None:
            return drafter.propose(step)
        if not only_decodes:
            series.other_steps += 1
            return draft_with_stock(step) if series.other_steps <= MAX_OTHER_STEPS else drafter.propose(step)

        comparison = self._comparison(state)
        with self._stock.syncing():
            batch, outputs = drafter.rehearse(step)
            requests = [] if step.is_dummy else comparison.note(batch, outputs, step.num_drafts)
            # Stock goes last, so that any stored logits are those of its drafts. Its graphs have not been proven.
            with self._stock.graphs.bypassed():
                drafts = draft_with_stock(step)
            self._weigh(state, series, comparison.compare(requests, drafts))
        return drafts

    def _begin_if_due(self, state: Bound | Drafting, step: TargetStep, *, only_decodes: bool) -> None:
        self._steps += 1
        self._decode_steps += only_decodes
        is_time_to_vote = self._platform.settings.drafts_in_lockstep and self._steps % VOTE_EVERY == 0
        if is_time_to_vote and self._platform.peers.any(self._has_unshared_update):
            self._has_unshared_update = False
            self.begin()
        # A server's first request is often alone, and then no mix-up of rows can show.
        if not self._has_seen_a_batch and state.drafter.demand(step).num_reqs > 1:
            self._has_seen_a_batch = True
            self.begin()
        every = self._platform.settings.options.audit
        if every and only_decodes and self._decode_steps % every == 0 and self.series is None:
            self.series = Series(wanted=1)

    def _weigh(self, state: Bound | Drafting, series: Series, finding: Finding) -> None:
        peers = self._platform.peers
        if finding.difference:
            series.doubts += 1
        elif finding.is_judged:
            series.doubts = max(0, series.doubts - 1)

        is_in_doubt = peers.any(series.doubts > 0)
        self.has_doubted |= is_in_doubt
        if peers.any(series.doubts >= MAX_DOUBTS):
            self._fail(finding.difference or "another rank has found the difference")
            return
        # A direct write to a weight leaves our copies of it stale. A small one may show only as a near tie.
        is_audited = bool(self._platform.settings.options.audit)
        if finding.difference or (is_audited and finding.has_other_drafts):
            state.heads.refresh()
        if finding.difference:
            message = "graph-proposer refreshes its copies of the weights, since a step differs from stock's: %s."
            logger.info(message, finding.difference)

        series.checks += 1
        series.wanted -= peers.any(finding.is_judged)
        is_settled = not is_in_doubt and series.wanted <= 0
        if is_settled or series.checks == MAX_CHECKS:
            self.series = None

    def _fail(self, difference: str) -> None:
        """A live check never stops a server, so `strict` has no say."""
        self.has_failed = True
        self._counts.audit("mismatch")
        logger.warning(
            "graph-proposer's round keeps differing from stock's on live steps (%s), so vLLM's stock %s speculator "
            "drafts from now on. The text is not affected. If the round has drafted before, reset the prefix cache, "
            "since the draft's keys of cached prompts may be wrong.",
            difference,
            self._platform.settings.method,
        )

    def _comparison(self, state: Bound | Drafting) -> StepComparison:
        round, module = state.drafter.dispatcher.round, state.heads.module
        is_quantized = round.head.operators.is_quantized or module.is_quantized
        return StepComparison(
            round=round,
            logits=module.reference().logits,
            dtype=torch.int8 if is_quantized else round.head.weights.dtype,
            max_model_len=self._stock.max_model_len,
            window=self._platform.settings.options.window,
            stock_ignores_rejections=self._platform.stock_ignores_rejections,
        )
