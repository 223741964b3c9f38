"""The two ways in which the self-check observes an eager round."""

from collections import defaultdict

from torch import Tensor

from graph_proposer.round.observer import Observer, Stage, T
from graph_proposer.selfcheck.rounding import Perturb


class Recording(Observer):
    """Keeps a copy of every stage, for the comparison with the reference."""

    def __init__(self) -> None:
        self.seen: dict[Stage, list[Tensor]] = defaultdict(list)  # a tensor [num_reqs, length, ...] for each step

    def note(self, stage: Stage, x: Tensor) -> None:
        self.seen[stage].append(x.clone())


class Perturbing(Observer):
    """Perturbs every result, to measure how much rounding can change a round.

    The round is made to pick the `drafts` [num_reqs, k] of a plain run, so that all steps of the two can be compared.
    """

    def __init__(self, perturb: Perturb, drafts: Tensor) -> None:
        self._perturb = perturb
        self._drafts = drafts

    def rounded(self, x: T) -> T:
        return self._perturb(x)

    def picked(self, drafts: Tensor, first_step: int) -> Tensor:
        return self._drafts[:, first_step : first_step + drafts.shape[1]].contiguous()
