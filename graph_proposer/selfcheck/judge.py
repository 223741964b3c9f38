"""Decides whether two runs of a round agree.

Drafts alone cannot say: a tie may fall either way in 16 bits, and a fault often leaves the best token on top. So the
tensors that lead to a draft must be close, and each draft must be about the best for the state that it came from.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.round.attention.reader import Attended
from graph_proposer.round.base import EagerRun, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.observer import UNOBSERVED
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.selfcheck.observers import Perturbing
from graph_proposer.selfcheck.picks import Picks
from graph_proposer.selfcheck.rounding import (
    HEADROOM,
    NEARLY_UNRELATED,
    PERTURBED_RUNS,
    Error,
    Perturb,
    first_fault,
    least_tolerance,
    needs_measuring,
    relative_error,
    row_errors,
    widened,
)

# A tie in a router can explain one round that differs, but not this many in a row.
MAX_INCONCLUSIVE = 8
_AFTER_ROUTING = ("attention", "states")  # the errors that another choice of experts can cause


class Verdict(NamedTuple):
    """All ranks get a verdict of the same kind, though only the rank that saw a difference can describe it."""

    expected: RoundOutputs
    fault: str | None = None
    is_judged: bool = True  # False if the expected states overflowed, which says nothing about the other run
    inconclusive: str | None = None  # a difference that a tie in a router could explain


@dataclass(frozen=True)
class Judge:
    dtype: torch.dtype  # of the draft's activations
    picks: Picks
    is_quantized: bool = False  # whether any layer rounds its weights or its input to 8 bits
    has_experts: bool = False
    ranks: RankGroup = ALONE

    def compare(self, batch: Batch, found: RoundOutputs, run_eagerly: EagerRun) -> Verdict:
        """Compares a replay that has just ended with an eager run of the same batch. It waits for the device."""
        num_reqs = len(batch.seq_lens)
        pick_errors = self.pick_errors(batch, found)
        expected = run_eagerly(UNOBSERVED)
        if self.ranks.any(not expected.states[:num_reqs].isfinite().all()):
            return Verdict(expected, is_judged=False)

        errors = list(self._errors(found, expected, num_reqs))
        median = self._median_error([found], expected, num_reqs)
        # Over a whole round, rounding has rare large effects. So a fault has to survive a longer measurement too.
        for num_runs in (PERTURBED_RUNS, 4 * PERTURBED_RUNS):
            if not self.ranks.any(needs_measuring([*errors, median])):
                break
            observer = Perturbing(Perturb(self.dtype), expected.drafts)
            perturbed = [run_eagerly(observer) for _ in range(num_runs)]
            errors = widened(errors, (self._errors(run, expected, num_reqs) for run in perturbed))
            median_change = self._median_error(perturbed, expected, num_reqs).size
            median = median._replace(tolerance=max(median.tolerance, HEADROOM * median_change))
            expected = run_eagerly(UNOBSERVED)  # a sampler keeps the logits of the last run

        # Another expert can move a row by any amount, though not to NaN.
        unsure = [x for x in errors if self._may_reroute and x.name in _AFTER_ROUTING and x.size < torch.inf]
        sure = [error for error in errors if error not in unsure]
        fault = self.ranks.agreed(first_fault([*sure, *pick_errors]))
        inconclusive = self.ranks.agreed(first_fault([median, *unsure])) if self.has_experts else None
        return Verdict(expected, fault, inconclusive=inconclusive)

    def pick_errors(self, batch: Batch, found: RoundOutputs) -> list[Error]:
        """Returns how far a run's drafts are from those that its own states call for."""
        tolerance = least_tolerance(torch.int8 if self.is_quantized else self.dtype)
        return list(self.picks.errors(batch, found, tolerance))

    def reading_fault(
        self, found: Attended, expected: Attended, name: str = "a long context's attention"
    ) -> str | None:
        """Returns a fault if two reads of the same contexts differ. The first row's context must not be empty."""
        # An error in the log-sum-exp is a relative error in the weight that the context gets beside the tail.
        # A kernel may hold its scores in the draft's dtype, so what rounding them can explain is left out.
        rounding = torch.finfo(self.dtype).eps * expected.lse[0].abs()
        lse_error = ((found.lse[0] - expected.lse[0]).abs() - rounding).nan_to_num(torch.inf).max().item()
        size = max(relative_error(found.out, expected.out), lse_error)
        return self.ranks.agreed(first_fault([Error(name, size, least_tolerance(self.dtype))]))

    def _errors(self, found: RoundOutputs, expected: RoundOutputs, num_reqs: int) -> Iterator[Error]:
        tolerance = least_tolerance(self.dtype)
        after_routing = NEARLY_UNRELATED if self._may_reroute else tolerance
        steps = found.states.shape[1]
        differs = found.drafts[:num_reqs, :steps].cpu() != expected.drafts[:num_reqs, :steps].cpu()
        # Once two drafts of a request differ, its later steps had different inputs.
        comparable = torch.ones_like(differs)  # [num_reqs, steps]
        comparable[:, 1:] = differs.cumsum(1)[:, :-1] == 0
        first_step = comparable & (torch.arange(steps) == 0)
        slots = expected.slots.cpu()
        written = (slots[: found.keys.shape[1]] >= 0).expand(len(found.keys), -1)  # the same rows in each cache group

        yield Error("slots", float((found.slots.cpu() != slots).sum()), tolerance=0)
        yield Error("keys", _error_where(written, found.keys, expected.keys), tolerance)
        yield Error("values", _error_where(written, found.values, expected.values), tolerance)
        yield Error("the first attention", _error_where(first_step, found.attended, expected.attended), tolerance)
        yield Error("attention", _error_where(comparable, found.attended, expected.attended), after_routing)
        yield Error("states", _error_where(comparable, found.states, expected.states), after_routing)

    def _median_error(self, runs: list[RoundOutputs], expected: RoundOutputs, num_reqs: int) -> Error:
        """Returns the error of the median request's first state. Most requests meet no tie in a router."""
        errors = torch.cat([row_errors(run.states[:num_reqs, 0], expected.states[:num_reqs, 0]) for run in runs])
        return Error("states after the experts", float(errors.median()), least_tolerance(self.dtype))

    @property
    def _may_reroute(self) -> bool:
        """Whether rounding is coarse enough to swap two experts that tie, which moves all that follows them."""
        return self.has_experts and (self.is_quantized or self.dtype != torch.float32)


def _error_where(mask: Tensor, found: Tensor, expected: Tensor) -> float:
    """Returns the worst relative error of the rows that `mask` selects in the two leading dimensions."""
    return relative_error(found[: len(mask)].cpu()[mask], expected[: len(mask)].cpu()[mask])
