"""Whether two runs of a round agree.

Drafts alone cannot say: a tie may fall either way in 16 bits, and a fault often leaves the best token on top. So the
tensors that lead to a draft must be close, and each draft must be about the best for the state that it came from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.round.attention.reader import Attended
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.hooks import perturbed_runs
from graph_proposer.selfcheck.picks import Picks
from graph_proposer.selfcheck.rounding import (
    HEADROOM,
    NEARLY_UNRELATED,
    PERTURBED_RUNS,
    Error,
    first_fault,
    least_tolerance,
    needs_measuring,
    relative_error,
    row_errors,
    widened,
)

# Relative errors, where rounding is not measured.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.15, torch.int8: 0.3}
# In standard deviations of the logits. Both sides compute them from the same state.
PICK_TOLERANCES = TOLERANCES | {torch.bfloat16: 0.05}
# A tie can explain one round that differs, but not so many in a row.
MAX_INCONCLUSIVE = 8
_AFTER_ROUTING = "attention", "states"


class Verdict(NamedTuple):
    """The same on every rank in having a fault or a doubt or neither, and in being judged."""

    expected: RoundOutputs
    fault: str | None = None
    is_judged: bool = True  # not if the expected states overflow, which says nothing about the run on trial
    inconclusive: str | None = None  # a difference that a router's tie could explain


@dataclass(frozen=True)
class Judge:
    dtype: torch.dtype  # the narrowest that the round computes in
    picks: Picks
    routed: bool = False  # the last block has experts
    ranks: RankGroup = ALONE
    head: Head[HeadWeights] | None = None  # if `expect` runs this head eagerly, which lets rounding be measured

    def compare(self, batch: Batch, found: RoundOutputs, expect: Callable[[], RoundOutputs]) -> Verdict:
        """Holds a run that has just ended to the one that `expect` makes. It waits for the device."""
        num_reqs, of_picks = len(batch.seq_lens), self.pick_errors(batch, found)
        expected = expect()
        if self.ranks.any(not expected.states[:num_reqs].isfinite().all()):
            return Verdict(expected, is_judged=False)
        errors, typical = list(self.errors(found, expected, num_reqs)), self._typical([found], expected, num_reqs)
        # Over a whole round, rounding has rare large effects. So a fault has to survive a longer measurement too.
        for count in PERTURBED_RUNS, 4 * PERTURBED_RUNS:
            if not (self.head and self.ranks.any(needs_measuring([*errors, typical]))):
                break
            perturbed = perturbed_runs(self.head, expect, count)
            errors = widened(errors, (self.errors(each, expected, num_reqs) for each in perturbed))
            rounding = self._typical(perturbed, expected, num_reqs).size
            typical = typical._replace(tolerance=max(typical.tolerance, HEADROOM * rounding))
            expected = expect()  # a sampler keeps the logits of the last run
        # Another expert can move a row by any amount, though not to NaN.
        unsure = [x for x in errors if self._may_reroute and x.name in _AFTER_ROUTING and x.size < torch.inf]
        fault = self.ranks.agreed(first_fault([*(x for x in errors if x not in unsure), *of_picks]))
        inconclusive = self.ranks.agreed(first_fault([typical, *unsure])) if self.routed else None
        return Verdict(expected, fault, inconclusive=inconclusive)

    def pick_errors(self, batch: Batch, found: RoundOutputs) -> list[Error]:
        return list(self.picks.errors(batch, found, PICK_TOLERANCES[self.dtype]))

    def reading_fault(self, found: Attended, expected: Attended) -> str | None:
        """For two reads of a context, whose first row is not empty."""
        lse_error = (found.lse[0] - expected.lse[0]).abs().nan_to_num(torch.inf).max().item()
        error = max(relative_error(found.out.cpu(), expected.out.cpu()), lse_error)
        is_fault = error > TOLERANCES[self.dtype]
        return self.ranks.agreed(f"a long context's attention off by {error:.2g}" if is_fault else None)

    def errors(self, found: RoundOutputs, expected: RoundOutputs, num_reqs: int) -> Iterator[Error]:
        tolerance, steps = self._tolerance, found.states.shape[1]
        loose = NEARLY_UNRELATED if self._may_reroute else tolerance
        drafts, other_drafts = (outputs.drafts[:num_reqs, :steps].cpu() for outputs in (found, expected))
        # Once two drafts differ, the later steps had different inputs.
        comparable = torch.ones_like(drafts, dtype=torch.bool)
        comparable[:, 1:] = (drafts != other_drafts).cumsum(1)[:, :-1] == 0
        slots = expected.slots.cpu()

        def error(name: str, where: Tensor) -> float:
            return relative_error(*(getattr(each, name)[: len(where)].cpu()[where] for each in (found, expected)))

        yield Error("slots", float((found.slots.cpu() != slots).sum()), 0)
        for name in ("keys", "values"):
            yield Error(name, error(name, (slots >= 0).expand(len(found.keys), -1)), tolerance)
        yield Error("the first attention", error("attended", comparable & (torch.arange(steps) == 0)), tolerance)
        yield Error("attention", error("attended", comparable), loose)
        yield Error("states", error("states", comparable), loose)

    def _typical(self, runs: list[RoundOutputs], expected: RoundOutputs, num_reqs: int) -> Error:
        """Of the median request's first state. Most requests meet no tie in a router."""
        errors = torch.cat([row_errors(run.states[:num_reqs, 0], expected.states[:num_reqs, 0]) for run in runs])
        return Error("states after the experts", float(errors.median()), self._tolerance)

    @property
    def _may_reroute(self) -> bool:
        """In 16 bits a router's tie can swap an expert, and all that follows it moves."""
        return self.routed and self.dtype != torch.float32

    @property
    def _tolerance(self) -> float:
        return least_tolerance(self.head.weights.cos_sin.dtype) if self.head else TOLERANCES[self.dtype]
