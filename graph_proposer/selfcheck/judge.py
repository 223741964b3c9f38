"""Whether two runs of a round agree.

Drafts alone cannot say: a tie may fall either way in 16 bits, and a fault often leaves the best token on top. So the
tensors that lead to a draft must be close, and each draft must be about the best for the state that it came from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.attention.reader import Attended
from graph_proposer.batch import Batch
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.ranks import ALONE, RankGroup
from graph_proposer.selfcheck.picks import Error, Picks

# Relative errors. Rounding stays well under them, and a fault is of the order of 1.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.15, torch.int8: 0.3}
# In 16 bits a router's tie can swap an expert, and all that follows it moves.
AFTER_ROUTING = 0.8


class Verdict(NamedTuple):
    """The same on every rank in having a fault or not, and in being judged."""

    expected: RoundOutputs
    fault: str | None = None
    is_judged: bool = True  # not if the expected states overflow, which says nothing about the run on trial


@dataclass(frozen=True)
class Judge:
    dtype: torch.dtype  # the narrowest that the round computes in
    picks: Picks
    routed: bool = False  # the last block has experts
    ranks: RankGroup = ALONE

    def compare(self, batch: Batch, found: RoundOutputs, expect: Callable[[], RoundOutputs]) -> Verdict:
        """Holds a run that has just ended to the one that `expect` makes. It waits for the device."""
        num_reqs = len(batch.seq_lens)
        of_picks = list(self.picks.errors(batch, found, TOLERANCES[self.dtype]))
        expected = expect()
        if self.ranks.any(not expected.states[:num_reqs].isfinite().all()):
            return Verdict(expected, is_judged=False)
        errors = [*self.errors(found, expected, num_reqs), *of_picks]
        faults = (f"{name} off by {size:.2g}" for name, size, tolerance in errors if size > tolerance)
        return Verdict(expected, self.ranks.agreed(next(faults, None)))

    def reading_fault(self, found: Attended, expected: Attended) -> str | None:
        """For two reads of a context, whose first row is not empty."""
        lse_error = (found.lse[0] - expected.lse[0]).abs().nan_to_num(torch.inf).max().item()
        error = max(relative_error(found.out.cpu(), expected.out.cpu()), lse_error)
        is_fault = error > TOLERANCES[self.dtype]
        return self.ranks.agreed(f"a long context's attention off by {error:.2g}" if is_fault else None)

    def errors(self, found: RoundOutputs, expected: RoundOutputs, num_reqs: int) -> Iterator[Error]:
        tolerance, steps = TOLERANCES[self.dtype], found.states.shape[1]
        loose = AFTER_ROUTING if self.routed and self.dtype != torch.float32 else tolerance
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


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row. A row that is small beside the others is held to their scale."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    norms = expected.norm(dim=1)
    errors: Tensor = (found - expected).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))
    return errors.nan_to_num(torch.inf, torch.inf).max().item()
