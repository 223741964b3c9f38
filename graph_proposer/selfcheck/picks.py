"""Whether a round's drafts follow from its own states."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.rounding import Error

LOGITS_ROWS = 16  # at a time: an audit runs when the cache has taken the device's memory


class Picks(Protocol):
    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        """Call it before the round runs again, which would overwrite what a sampler has stored."""

    def made_up_requests(self) -> AbstractContextManager[object]:
        """Lets probes run. Whatever belongs to real requests is put back afterwards."""
        return nullcontext()

    def next_probe(self, num_reqs: int) -> None:
        """The next round runs on that many made-up requests."""
        return None


class GreedyPicks(Picks):
    """`logits` takes states [rows, hidden] to [rows, vocab], by other code than the round's."""

    def __init__(self, logits: Layer) -> None:
        self._logits = logits

    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        num_reqs, steps = len(batch.seq_lens), found.states.shape[1]
        states = found.states[:num_reqs].flatten(0, 1).split(LOGITS_ROWS)
        parts = zip(states, found.drafts[:num_reqs, :steps].cpu().flatten().split(LOGITS_ROWS), strict=True)
        yield Error("drafts", max(shortfall(self._logits(rows), tokens) for rows, tokens in parts), tolerance)


def shortfall(logits: Tensor, drafts: Tensor) -> float:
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
