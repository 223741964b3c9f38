"""How many rounds are controls, and what they have shown. It is given only numbers that every rank has."""

from collections import Counter

from graph_proposer.round.counts import Arm
from graph_proposer.serving.control.evidence import MARGIN, Alarm, Outcomes, Proof

# One round in 2 is a control for the first 2,048 rounds that have a graph. The share then halves whenever that count
# has doubled. So it is one in 64 once 32,768 rounds have been weighed, which is within 33,000 rounds of a trial's
# beginning, or as soon as the graphs are proven.
DENSEST, SPARSEST = 2, 64
DENSE_ROUNDS = 2048


class Trial:
    def __init__(self, k: int, audit: int | None, alarm: Alarm) -> None:
        """A trial lasts until the weights or the graphs change. `alarm` outlives it, and keeps its evidence."""
        self._audit = audit
        self._alarm = alarm
        self._proof = Proof(k)
        self._recent_rows = 0.0
        self._recent_accepted = 0.0
        self._rows = Counter[Arm]()
        self._accepted = Counter[Arm]()
        self.rounds = 0
        self.is_proven = False
        alarm.begin()

    @property
    def one_in(self) -> int:
        """One round in so many is a control now."""
        halvings = (self.rounds // DENSE_ROUNDS).bit_length()
        scheduled = SPARSEST if self.is_proven else min(DENSEST << halvings, SPARSEST)
        return max(DENSEST, min(scheduled, self._audit or SPARSEST))

    def weigh(self, outcomes: Outcomes, rounds: int) -> None:
        """`rounds` had a graph. `outcomes` leaves out those of them that have no row to count."""
        self.rounds += rounds
        if not len(outcomes.rows):
            return
        for arm, rows, accepted in outcomes.by_arm():
            self._rows[arm] += rows
            self._accepted[arm] += accepted
        if self._recent_rows:  # the first outcomes only show what is usual
            usual = self._recent_accepted / self._recent_rows
            self._alarm.weigh(outcomes, usual)
            if not self.is_proven:
                self._proof.weigh(outcomes, usual)
                # The proof is about the average round, where a loss in a few large batches hardly shows.
                rows_agree = self.acceptance_length("graph") >= (1 - MARGIN) * self.acceptance_length("control")
                self.is_proven = self._proof.holds and rows_agree
        self._recent_rows = self._recent_rows / 2 + int(outcomes.rows.sum())
        self._recent_accepted = self._recent_accepted / 2 + int(outcomes.accepted.sum())

    def acceptance_length(self, arm: Arm) -> float:
        return 1 + self._accepted[arm] / max(self._rows[arm], 1)
