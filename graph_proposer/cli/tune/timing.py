"""The times of an engine's steps at one batch size, and how far to trust them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, quantiles

from graph_proposer.engine.commands.cost import Cost

FEWEST_TURNS = 3  # that can show a spread


@dataclass(frozen=True)
class Timing:
    cost: Cost  # the median
    spread: float | None = None  # half of the interquartile range, as a share of the median
    turns: int = 1

    @staticmethod
    def of(costs: Sequence[Cost]) -> "Timing":
        cost = Cost(median(each.target_ms for each in costs), median(each.draft_ms for each in costs))
        if len(costs) < FEWEST_TURNS:
            return Timing(cost, turns=len(costs))
        low, middle, high = quantiles([each.ms for each in costs])
        return Timing(cost, (high - low) / 2 / middle, len(costs))

    @property
    def margin(self) -> float:
        """Twice the standard error of the median, as a share of it, if the noise is normal. 0 if it is not known."""
        deviation = (self.spread or 0) / 0.6745
        return 2 * deviation * math.sqrt(math.pi / 2 / self.turns)


@dataclass(frozen=True)
class BatchCosts:
    size: int
    prompt_token: Cost
    plain: Timing  # a step with no speculation
    rounds: dict[int, Timing]  # by k, from 0

    def margin(self, k: int) -> float:
        """Returns how far off a speed-up at that k may be, as a share of it."""
        return math.hypot(self.plain.margin, self.rounds[k].margin)
