"""Checks that a round's drafts follow from that round's own states."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.rounding import Error

# Logits are computed for this many rows at a time, since an audit runs when the cache has taken the device's memory.
LOGITS_ROWS = 16


class Picks(Protocol):
    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        """Yields the errors of the drafts. Call it before another run overwrites what a sampler has stored."""

    def made_up_requests(self) -> AbstractContextManager[object]:
        """Lets probes run. Whatever belongs to real requests is put back afterwards."""
        return nullcontext()

    def next_probe(self, num_reqs: int) -> None:
        """Prepares for a round on that many made-up requests."""
        return None


class GreedyPicks(Picks):
    """`logits` takes states [rows, hidden] to [rows, vocab], by other code than the round's."""

    def __init__(self, logits: Layer) -> None:
        self._logits = logits

    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        num_reqs = len(batch.seq_lens)
        states = found.states[:num_reqs].flatten(0, 1)
        drafts = found.drafts[:num_reqs, : found.states.shape[1]].cpu().flatten()
        parts = zip(states.split(LOGITS_ROWS), drafts.split(LOGITS_ROWS), strict=True)
        yield Error("drafts", max(shortfall(self._logits(rows), tokens) for rows, tokens in parts), tolerance)


def shortfall(logits: Tensor, drafts: Tensor) -> float:
    """Returns how far the worst draft's logit is below its row's best, in standard deviations of that row.

    What the rounding of the two logits can explain is left out.
    """
    if drafts.min() < 0 or drafts.max() >= logits.shape[1]:
        return torch.inf
    rounding = 2 * torch.finfo(logits.dtype).eps
    logits = logits.float()
    best = logits.amax(1)
    in_vocabulary = logits > -torch.inf
    count = in_vocabulary.sum(1, keepdim=True)
    mean = logits.where(in_vocabulary, 0).sum(1, keepdim=True) / count
    spread = ((logits - mean).where(in_vocabulary, 0).square().sum(1) / count[:, 0]).sqrt()
    drafted = logits.gather(1, drafts[:, None].to(logits.device))[:, 0]
    gap = (best - drafted - rounding * best.abs()).clamp(min=0)
    return (gap / spread.clamp(min=1e-30)).cpu().nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
