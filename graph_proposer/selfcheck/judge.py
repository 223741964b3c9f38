"""Whether two runs of a round agree.

Drafts alone cannot say: a tie may fall either way in 16 bits, and a fault often leaves the best token on top. So the
tensors that lead to a draft must be close, and each draft must be about the best for the state that it came from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from graph_proposer.attention.reader import Attended
from graph_proposer.draft.operators import Layer
from graph_proposer.draft.round import RoundOutputs

# Relative errors. Rounding stays well under them, and a fault is of the order of 1.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 0.03, torch.bfloat16: 0.15, torch.int8: 0.3}
# In 16 bits a router's tie can swap an expert, and all that follows it moves.
AFTER_ROUTING = 0.8
LOGITS_ROWS = 16  # at a time: an audit runs when the cache has taken the device's memory


@dataclass(frozen=True)
class Judge:
    dtype: torch.dtype  # the narrowest that the round computes in
    routed: bool = False  # the last block has experts
    # States [rows, hidden] -> [rows, vocab], by other code than the round's. None if drafts are sampled.
    logits: Layer | None = None
    on_any_rank: Callable[[bool], bool] = bool

    def fault(self, found: RoundOutputs, expected: RoundOutputs, num_reqs: int) -> str | None:
        """What is wrong with the first `num_reqs` rows, the same on every rank in being None or not. It syncs."""
        faults = [
            f"{name} off by {error:.2g}" for name, error, most in self.errors(found, expected, num_reqs) if error > most
        ]
        return self.agreed(faults[0] if faults else None)

    def reading_fault(self, found: Attended, expected: Attended) -> str | None:
        """For two reads of a context, whose first row is not empty."""
        lse_error = (found.lse[0] - expected.lse[0]).abs().nan_to_num(torch.inf).max().item()
        error = max(_relative_error(found.out.cpu(), expected.out.cpu()), lse_error)
        return self.agreed(f"a long context's attention off by {error:.2g}" if error > TOLERANCES[self.dtype] else None)

    def agreed(self, fault: str | None) -> str | None:
        return (fault or "a fault on another rank") if self.on_any_rank(fault is not None) else None

    def errors(self, found: RoundOutputs, expected: RoundOutputs, num_reqs: int) -> Iterator[tuple[str, float, float]]:
        """Each comparison's name, error and tolerance."""
        tolerance, steps = TOLERANCES[self.dtype], found.states.shape[1]
        loose = AFTER_ROUTING if self.routed and self.dtype != torch.float32 else tolerance
        drafts, other_drafts = (outputs.drafts[:num_reqs, :steps].cpu() for outputs in (found, expected))
        # Once two drafts differ, the later steps had different inputs.
        comparable = torch.ones_like(drafts, dtype=torch.bool)
        comparable[:, 1:] = (drafts != other_drafts).cumsum(1)[:, :-1] == 0
        slots = expected.slots.cpu()

        def error(name: str, where: Tensor) -> float:
            return _relative_error(*(getattr(each, name)[: len(where)].cpu()[where] for each in (found, expected)))

        yield "slots", float((found.slots.cpu() != slots).sum()), 0
        for name in ("keys", "values"):
            yield name, error(name, (slots >= 0).expand(len(found.keys), -1)), tolerance
        yield "the first attention", error("attended", comparable & (torch.arange(steps) == 0)), tolerance
        yield "attention", error("attended", comparable), loose
        yield "states", error("states", comparable), loose
        if self.logits is not None:
            states = found.states[:num_reqs].flatten(0, 1).split(LOGITS_ROWS)
            parts = zip(states, drafts.flatten().split(LOGITS_ROWS), strict=True)
            yield "drafts", max(_shortfall(self.logits(rows), tokens) for rows, tokens in parts), tolerance


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row. A row that is small beside the others is held to their scale."""
    found, expected = found.flatten(1).float(), expected.flatten(1).float()
    norms = expected.norm(dim=1)
    errors: Tensor = (found - expected).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


def _shortfall(logits: Tensor, drafts: Tensor) -> float:
    """How far the worst draft's logit is below the best one, beyond rounding, in standard deviations of its row."""
    if drafts.min() < 0 or drafts.max() >= logits.shape[1]:
        return torch.inf
    rounding, logits = 2 * torch.finfo(logits.dtype).eps, logits.float()
    best, in_vocabulary = logits.amax(1), logits > -torch.inf
    count = in_vocabulary.sum(1, keepdim=True)
    mean = logits.where(in_vocabulary, 0).sum(1, keepdim=True) / count
    spread = ((logits - mean).where(in_vocabulary, 0).square().sum(1) / count[:, 0]).sqrt()
    gap = (best - logits.gather(1, drafts[:, None].to(logits.device))[:, 0] - rounding * best.abs()).clamp(min=0)
    return (gap / spread.clamp(min=1e-30)).cpu().nan_to_num(torch.inf, torch.inf).max().item()
