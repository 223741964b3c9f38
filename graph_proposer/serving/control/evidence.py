"""Two sequential tests that compare the arms. Both stay valid however often they are looked at.

Each test keeps a few bets. A round multiplies a bet's wealth by a factor whose mean is at most 1 if the test's null
hypothesis holds. By Ville's inequality, wealth then ever grows n-fold with a chance of at most 1 / n.

That mean is taken over the draw of the round's arm alone. So the rows of a round may depend on each other, and traffic
may drift in any way.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graph_proposer.round.counts import Arm

# Sound graphs are retired with at most this chance in HORIZON rounds, with any number of weight updates.
FALSE_ALARMS = 1e-4
HORIZON = 1_000_000
# Graphs that lose this part of the acceptance length, or more, are called proven with a chance of at most FALSE_PROOFS.
MARGIN = 0.03
FALSE_PROOFS = 1e-3

# The best slope is about the loss for each row divided by a row's variance. These go from 0.002 to 4.
_SLOPES = 2.0 ** np.arange(-9, 3)[:, None]
# The part of its wealth that a bet would lose in the worst possible round. Small batches want small stakes.
_STAKES = 0.9 / 3.0 ** np.arange(5)[:, None]


class Outcomes(NamedTuple):
    """What became of some rounds' drafts. Each field is [rounds]."""

    share: NDArray[np.float64]  # the chance that the round had of being a control
    is_control: NDArray[np.bool_]
    rows: NDArray[np.int64]
    accepted: NDArray[np.int64]  # drafts, over all its rows

    def by_arm(self) -> Iterator[tuple[Arm, int, int]]:
        """Yields each arm with its rows and its accepted drafts."""
        arms: dict[Arm, NDArray[np.bool_]] = {"graph": ~self.is_control, "control": self.is_control}
        for arm, rounds in arms.items():
            yield arm, int(self.rows[rounds].sum()), int(self.accepted[rounds].sum())


class Alarm:
    """Its null hypothesis is that the graphs' drafts are accepted at least as well as eager's.

    Each bet guesses a round's arm from its acceptance, and takes a good round for a control. Its factor is the
    probability that it gave to the true arm, divided by the probability that the draw gave to it.

    All bets together are given at most 1 in HORIZON rounds. Half of that comes at the beginnings. The other half comes
    round by round, so a fault that starts late is caught too, whatever the bets have lost until then.
    """

    def __init__(self, false_alarms: float = FALSE_ALARMS, horizon: int = HORIZON) -> None:
        self._false_alarms = false_alarms
        self._horizon = horizon
        self._wealth = np.zeros(len(_SLOPES))
        self._beginnings = 0

    def begin(self) -> None:
        self._beginnings += 1
        self._wealth += 0.5 / (self._beginnings * (self._beginnings + 1))  # 1/4 + 1/12 + 1/24 + ... = 1/2

    def weigh(self, outcomes: Outcomes, usual: float) -> None:
        """`usual` is a guess of the accepted drafts for each row, made from earlier rounds."""
        share, is_control, rows, accepted = outcomes
        log_odds = np.log(share / (1 - share)) + _SLOPES * (accepted - usual * rows)  # [bets, rounds], of a control
        log_guessed = -np.logaddexp(0, np.where(is_control, -log_odds, log_odds))
        log_factors = log_guessed - np.log(np.where(is_control, share, 1 - share))
        self._wealth += 0.5 * len(rows) / self._horizon
        self._wealth *= np.exp(log_factors.sum(axis=1))

    @property
    def has_fired(self) -> bool:
        return bool(self._wealth.mean() * self._false_alarms > 1)


class Proof:
    """Its null hypothesis is that the graphs lose at least MARGIN of eager's acceptance length in the average round.

    Each round gives an unbiased estimate of how far the graphs' length lies above that limit, and the bets are on it.
    """

    def __init__(self, k: int, false_proofs: float = FALSE_PROOFS) -> None:
        self._k = k
        self._false_proofs = false_proofs
        self._log_wealth = np.zeros(len(_STAKES))

    def weigh(self, outcomes: Outcomes, usual: float) -> None:
        share, is_control, rows, accepted = outcomes
        control_weight, graph_weight = (1 - MARGIN) / share, 1 / (1 - share)
        surprise = accepted / rows - usual
        lead = np.where(is_control, -control_weight, graph_weight) * surprise + MARGIN * (1 + usual)
        # In the worst round, a control has all its drafts accepted or a graph has none.
        worst = np.maximum(control_weight * (self._k - usual), graph_weight * usual)
        self._log_wealth += np.log1p(_STAKES * lead / worst).sum(axis=1)

    @property
    def holds(self) -> bool:
        return bool(np.logaddexp.reduce(self._log_wealth) > np.log(len(_STAKES) / self._false_proofs))
