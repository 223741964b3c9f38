"""Probabilistic drafts. They are the one path on which a fault of ours could bias the text.

The verifier accepts a draft by the logits that were stored with it. So those must be the draft's own, in its request's
row, and the draft must be drawn from them with that request's noise.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode import speculator as stock  # a platform may replace its gumbel_sample

from graph_proposer.engine.draft.stock_sampler import StockSampler
from graph_proposer.engine.platforms.default import VllmPlatform
from graph_proposer.round.attention.reader import restoring
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.picks import LOGITS_ROWS, shortfall
from graph_proposer.selfcheck.rounding import Error, relative_error

# So many requests of a probe sample. Their rows of stored logits are saved meanwhile, and a row is large.
PROBE_REQUESTS = 2


class ProbabilisticSampler(StockSampler):
    """Adds the self-check of what stock's sampler draws and stores."""

    def __init__(self, speculator: Any, platform: VllmPlatform, reference_logits: Layer) -> None:
        super().__init__(speculator, platform, reference_logits)
        self._stored = speculator.draft_logits
        self._probe_slots = min(PROBE_REQUESTS, len(self._stored.values))
        self._probes = count()
        self._before_probe: Tensor | None = None

    @contextmanager
    def made_up_requests(self) -> Iterator[None]:
        """Restores the stored logits and their rows afterwards. Each real step copies the other inputs anew."""
        slots, mapping = self._probe_slots, self._stored.row_mapping
        borrowed = [each[:slots] for each in (self._stored.values, mapping) if each is not None]
        with restoring(borrowed):
            if mapping is not None:
                mapping[:slots] = torch.arange(slots)
            self._speculator.idx_mapping.fill_(-1)
            try:
                yield
            finally:
                self._before_probe = None

    def next_probe(self, num_reqs: int) -> None:
        """Slots, temperatures and seeds differ each time, so that a graph which has frozen one of them fails."""
        owner = self._speculator
        turn = next(self._probes)
        sampled = min(num_reqs, self._probe_slots)
        owner.idx_mapping.fill_(-1)  # the other rows are of no request: they are greedy and store nothing
        owner.idx_mapping[:sampled] = (torch.arange(sampled) + turn) % self._probe_slots
        owner.temperature[: self._probe_slots] = 1.0 + turn % 3
        owner.seeds[: self._probe_slots] = torch.arange(self._probe_slots) + turn * self._probe_slots
        self._before_probe = self._samples_of_rows()

    def errors(self, batch: Batch, found: RoundOutputs, tolerance: float) -> Iterator[Error]:
        owner, mapping = self._speculator, self._stored.row_mapping
        slots = owner.idx_mapping[: len(batch.seq_lens)]
        rows = slots if mapping is None else torch.where(slots >= 0, mapping[slots], -1)  # -1: not on this rank
        if self._before_probe is not None:
            changed = (self._samples_of_rows() != self._before_probe).flatten(1).any(1)
            changed[rows[rows >= 0]] = False
            yield Error("another request's stored logits", float(changed.sum()), 0)
        for part in torch.arange(len(slots), device=slots.device).split(LOGITS_ROWS):
            greedy, mine = slots[part] < 0, rows[part] >= 0
            for step in range(found.states.shape[1]):
                logits = self._reference_logits(found.states[part, step])
                drafts = found.drafts[part, step]
                if greedy.any():
                    yield Error("drafts", shortfall(logits[greedy], drafts[greedy].cpu()), tolerance)
                if mine.any():
                    # The rows are picked first, since Ascend would copy the whole of a strided view to index it.
                    stored = self._stored.values[rows[part][mine]][:, step, : logits.shape[1]].contiguous()
                    yield Error("stored logits", _logits_error(stored, logits[mine]), tolerance)
                    positions = (batch.seq_lens - batch.num_rejected)[part][mine].long() + step
                    drawn = self._draw(stored, slots[part][mine], positions, step)
                    yield Error("sampled drafts", float((drawn != drafts[mine]).sum()), 0)

    def _draw(self, logits: Tensor, slots: Tensor, positions: Tensor, step: int) -> Tensor:
        """Draws the drafts again. vLLM's noise depends on the step only if logits are stored, so these are put back."""
        owner = self._speculator
        tokens: Tensor = stock.gumbel_sample(
            logits,
            slots,
            owner.temperature,
            owner.seeds,
            positions,
            apply_temperature=True,
            is_drafting=True,
            logits_cache=self._stored.values,
            logits_cache_col=self._steps[step],
            use_fp64=owner.use_fp64_gumbel,
            logits_cache_row_mapping=self._stored.row_mapping,
        )
        return tokens

    def _samples_of_rows(self) -> Tensor:
        """[rows, k, about 64]: enough to see that a row was written."""
        values: Tensor = self._stored.values
        return values[:, :, :: -(-values.shape[2] // 64)].nan_to_num()


def _logits_error(stored: Tensor, expected: Tensor) -> float:
    """Tokens outside a reduced vocabulary are at -inf."""
    outside = expected.isneginf()
    if (stored.isneginf() != outside).any():
        return torch.inf
    return relative_error(*(each.masked_fill(outside, 0).cpu() for each in (stored, expected)))
