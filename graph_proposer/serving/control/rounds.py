"""Draws each round's arm, pools the ranks' counts, and acts on what they show.

A rank that takes another arm than its peers hangs the server. So the arm follows only from the round's number and from
sums that all ranks took at the same round numbers. What one rank alone knows, such as a weight update, goes into those
sums first.
"""

import logging
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from random import Random

import numpy as np
from numpy.typing import NDArray

from graph_proposer.round.counts import Counts
from graph_proposer.round.readback import Copy
from graph_proposer.serving.control.evidence import MARGIN, Alarm, Outcomes
from graph_proposer.serving.control.tally import Tally
from graph_proposer.serving.control.trial import Trial
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import StockDraft

logger = logging.getLogger("vllm.graph_proposer")

SEED = 0  # of a generator of our own, so two runs of the same requests take the same arms
MIN_LAG = 8  # rounds
MIN_PERIOD = 16  # rounds from one pooling to the next. Where controls are rare, it grows to hold about two of them


class ControlRounds:
    def __init__(self, settings: Settings, stock: StockDraft, counts: Counts, *, is_first_rank: bool) -> None:
        """Tensor-parallel ranks see the same requests, so only the first of them counts and reports."""
        self._settings = settings
        self._stock = stock
        self._counts = counts
        self._is_first_rank = is_first_rank
        self._lag = max(MIN_LAG, 2 * settings.steps_in_flight)
        self._shares_arms = settings.drafts_in_lockstep  # with the other data-parallel ranks
        self._has_explained = False
        self.reset()

    def note_hand_over_at_load(self) -> None:
        """At load, all ranks hand over together. Later, one engine may do so alone, unless they draft in lockstep."""
        self._shares_arms = self._settings.shares_arms

    def reset(self) -> None:
        """Forgets vLLM's warm-up requests, which look live. Every rank must call it between the same two steps."""
        self._tally = Tally(self._settings.max_num_reqs, self._settings.head_steps, self._stock.device, self._lag)
        self._random = Random(SEED)
        self._alarm = Alarm()
        self._arms: deque[tuple[float, bool]] = deque()  # the share and the draw of each round that is not weighed yet
        self._number = 0  # of this round
        self._next_pooling = 0
        self._is_in_round = False
        self._changes_heard: int | None = None  # as of the last pooling at which a trial began
        self.trial: Trial | None = None  # there is none until some rank has had a request
        self.is_retired = False

    def add_request(self, slot: int) -> None:
        self._tally.add_request(slot)

    def start_round(self, step: TargetStep, changes: int) -> AbstractContextManager[object]:
        """Returns the context in which stock is to draft. `changes` counts this rank's weight updates and captures."""
        if not self.is_retired and self._takes_part(step):
            if self._number == self._next_pooling:
                self._pool(step, changes)
            self._is_in_round = not self.is_retired
        if self.is_retired or (self._is_in_round and self._draw_control()):
            return self._stock.graphs.bypassed()
        return nullcontext()

    def finish_round(self, step: TargetStep, replaced: Copy | None) -> None:
        """`replaced` [num_reqs] is above 0 where lookup has replaced the round's drafts."""
        if not self._is_in_round:
            return
        if self._is_first_rank and self.trial and not step.is_dummy:
            had_graph = self._stock.graphs.last_round_had_graph and step.num_drafts > 0
            self._tally.note_round(self._number, self._stock.requests_of(step), replaced, had_graph=had_graph)
        self._number += 1
        self._is_in_round = False

    def _takes_part(self, step: TargetStep) -> bool:
        """Whether the step counts as a round. A dummy step counts only if other ranks may run a real one beside it."""
        if not self._stock.graphs.were_captured or not step.has_cache:
            return False
        if reason := self._settings.no_controls:
            if not self._has_explained:
                self._log(
                    logging.INFO, "does not prove stock's graphs, because of %s. %s", reason.label, reason.sentence
                )
            self._has_explained = True
            return False
        return self._shares_arms or not step.is_dummy

    def _draw_control(self) -> bool:
        if self.trial is None:
            return False
        share = 1 / self.trial.one_in
        is_control = self._random.random() < share
        self._arms.append((share, is_control))
        return is_control

    def _pool(self, step: TargetStep, changes: int) -> None:
        """Sums the counts of the rounds that are old enough, and whether any rank wants a new trial."""
        first = self._number - len(self._arms)
        rounds = range(first, max(first, self._number - 2 * self._lag))
        own = self._tally.take(rounds) if rounds else np.zeros((3, 0), np.int64)
        # The dummy steps of start-up begin nothing, since vLLM may time them.
        wants_new_trial = changes != self._changes_heard if self.trial else not step.is_dummy
        offer = np.append(own, wants_new_trial)
        total = self._stock.graphs.sum_over_ranks(offer, across_data_parallel=self._shares_arms)

        if self.trial and rounds:
            self._weigh(self.trial, own, total[:-1].reshape(own.shape))
        if total[-1] and not self.is_retired:
            self._begin(changes)
        self._next_pooling += max(MIN_PERIOD, 2 * self.trial.one_in) if self.trial else MIN_PERIOD

    def _begin(self, changes: int) -> None:
        is_first = self.trial is None
        self.trial = Trial(self._settings.head_steps, self._settings.options.audit, self._alarm)
        self._changes_heard = changes
        self._arms.clear()  # those rounds may have run on the old weights
        message = "begins to prove stock's graphs. For now, one round in %d is an eager control."
        self._log(logging.INFO if is_first else logging.DEBUG, message, self.trial.one_in)

    def _weigh(self, trial: Trial, own: NDArray[np.int64], total: NDArray[np.int64]) -> None:
        """`own` has this rank's counts, and `total` their sum over the ranks. `Tally.take` gives their shape."""
        share, is_control = map(np.array, zip(*(self._arms.popleft() for _ in range(own.shape[1])), strict=True))
        _, own_rows, own_accepted = own
        for arm, num_rows, num_accepted in Outcomes(share, is_control, own_rows, own_accepted).by_arm():
            self._counts.control_rows(arm, num_rows, num_accepted)

        had_graph, rows, accepted = total
        has_rows, was_proven = rows > 0, trial.is_proven
        outcomes = Outcomes(share[has_rows], is_control[has_rows], rows[has_rows], accepted[has_rows])
        trial.weigh(outcomes, rounds=int(np.count_nonzero(had_graph)))
        if self._alarm.has_fired:
            self._retire(trial)
        elif trial.is_proven and not was_proven:
            self._counts.audit("passed")
            message = "has proven stock's graphs: the average round loses less than %.0f%% of the acceptance length. "
            message += "%s From now on, one round in %d is an eager control."
            self._log(logging.INFO, message, 100 * MARGIN, _figures(trial), trial.one_in)

    def _retire(self, trial: Trial) -> None:
        self.is_retired = True
        self._counts.audit("mismatch")
        message = "retired stock's graphs, which lower the acceptance length. %s Stock drafts eagerly from now on."
        self._log(logging.WARNING, message, _figures(trial))

    def _log(self, level: int, message: str, *args: object) -> None:
        if self._is_first_rank:
            logger.log(level, f"graph-proposer {message}", *args)


def _figures(trial: Trial) -> str:
    graph, control = trial.acceptance_length("graph"), trial.acceptance_length("control")
    return f"Over {trial.rounds} rounds it was {graph:.2f} in graphs and {control:.2f} in controls."
