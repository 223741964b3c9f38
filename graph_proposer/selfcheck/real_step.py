"""Compares our round with stock's on one real step that only decodes.

Our round has run first and written nothing. Stock then drafts, and writes the cache in its own way. So this sees what
no probe can: a step that we read wrongly, and a cache whose layout we mistake.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.base import Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.picks import shortfall
from graph_proposer.selfcheck.rounding import relative_error

MAX_REQUESTS = 8  # of a step are compared. The cache has taken the device's memory, and a row of logits is large

# These are wide, since the start-up check finds small faults. They hold for a key's relative error, which is 1.4
# between unrelated keys, and for how far a draft's logit is below the best, in standard deviations of the logits.
TOLERANCES = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.15, torch.int8: 0.5}
# A step differs if at least these shares do. Rounding changes a few sampled drafts, and a router's tie a few more.
SHARE_OF_REQUESTS = 0.25
SHARE_OF_DRAFTS = 0.3


class Rows(NamedTuple):
    """What we would write to the first layer's cache. Its input is the step's alone, so no rounding has built up."""

    keys: Tensor  # [positions, kv_heads, dim], as is `values`
    values: Tensor
    slots: Tensor  # [positions]

    def on_host(self, start: int, count: int) -> "Rows":
        return Rows(*(each[start : start + count].to("cpu", copy=True) for each in self))


class Request(NamedTuple):
    """What our round made of one request. It is all copied, since stock reuses the step's tensors."""

    row: int
    slots: list[int]  # of the positions that survived, by the block table through which the next rounds read them
    writes: list[Rows]  # of the round, and of the code that ingests prompts
    drafts: list[int]  # as many as stock should draft alike
    states: Tensor  # [steps, width]: what each draft was picked from


class Finding(NamedTuple):
    is_judged: bool = False
    difference: str | None = None  # set if the two differ by more than rounding usually explains
    has_other_drafts: bool = False  # whether any draft differs, if only by a tie


@dataclass(frozen=True, kw_only=True)
class StepComparison:
    round: Round
    logits: Layer  # by vLLM's draft module, which knows of any shortlist
    dtype: torch.dtype  # the narrowest that the round computes in
    max_model_len: int
    window: int | None
    stock_ignores_rejections: bool  # in the lengths of its steps after the first

    def note(self, batch: Batch, outputs: RoundOutputs, num_drafts: int) -> list[Request]:
        """Call it before stock drafts."""
        k, block_size = self.round.k, self.round.readers[0].block_size
        of_the_round = Rows(outputs.keys[0], outputs.values[0], outputs.slots)
        ingested = None if self.round.needs_prefill else Rows(*next(self.round.cache_rows(batch)), batch.slots)
        columns = batch.query_starts, batch.query_ends, batch.seq_lens, batch.num_rejected
        spans = torch.stack(columns, 1).tolist()
        requests = []
        for row in range(0, len(spans), -(-len(spans) // MAX_REQUESTS)):
            start, end, length, num_rejected = spans[row]
            if length + k >= self.max_model_len:  # there stock writes its later steps over the last position
                continue
            context = length - (end - start)
            positions = range(context, length - num_rejected)
            table = batch.block_table[row].tolist()
            writes = [of_the_round.on_host(row * (k + 1), len(positions))]
            if ingested:
                writes.append(ingested.on_host(start, len(positions)))
            comparable = self._comparable_drafts(num_drafts, context, num_rejected)
            request = Request(
                row=row,
                slots=[table[each // block_size] * block_size + each % block_size for each in positions],
                writes=writes,
                drafts=outputs.drafts[row, :comparable].tolist(),
                states=outputs.states[row].clone(),
            )
            requests.append(request)
        return requests

    def compare(self, requests: Sequence[Request], stock_drafts: Tensor) -> Finding:
        """Call it once stock has drafted `stock_drafts` [num_reqs, k]."""
        errors = [error for request in requests if (error := self._cache_error(request)) is not None]
        num_wrong = sum(error > TOLERANCES[self.dtype] for error in errors)
        num_compared, gaps = self._draft_gaps(requests, stock_drafts.tolist()) if requests else (0, [])
        num_other = sum(gap > TOLERANCES[self.dtype] for gap in gaps)

        difference = None
        if num_wrong and num_wrong >= SHARE_OF_REQUESTS * len(errors):
            difference = f"the keys or values of {num_wrong} of {len(errors)} requests are not those in the cache"
        elif num_other and num_other >= SHARE_OF_DRAFTS * num_compared and not self._drafts_may_differ:
            difference = f"{num_other} of {num_compared} drafts differ"
        return Finding(is_judged=bool(errors), difference=difference, has_other_drafts=bool(gaps))

    @property
    def _drafts_may_differ(self) -> bool:
        """Our int8 changes as many drafts as a fault might. So may vLLM's quantized layers, if drafts are sampled."""
        head = self.round.head
        return head.operators.is_quantized or (self.dtype == torch.int8 and head.sampler is not None)

    def _comparable_drafts(self, num_drafts: int, context: int, num_rejected: int) -> int:
        if self.window is not None and context > self.window:
            return 0
        return 1 if num_rejected and self.stock_ignores_rejections else num_drafts

    def _cache_error(self, request: Request) -> float | None:
        """Returns None if both sides have overflowed, which says nothing of either."""
        if not request.slots or any(rows.slots.tolist() != request.slots for rows in request.writes):
            return torch.inf
        keys, values = _read(self.round.readers[0], request.slots)
        pairs = [pair for rows in request.writes for pair in ((keys, rows.keys), (values, rows.values))]
        if any(not (stocks.isfinite().all() or ours.isfinite().all()) for stocks, ours in pairs):
            return None
        return max(relative_error(stocks, ours) for stocks, ours in pairs)

    def _draft_gaps(self, requests: Sequence[Request], stock_drafts: list[list[int]]) -> tuple[int, list[float]]:
        """Returns how many drafts were compared, and for each that differs, how far it is from being a tie.

        A request counts up to its first difference, since the later steps then had different inputs.
        """
        agreed = [_common_length(request.drafts, stock_drafts[request.row]) for request in requests]
        # A row for every request, because the ranks that share the output layer must all run it on as many.
        states = [each.states[min(step, len(each.states) - 1)] for each, step in zip(requests, agreed, strict=True)]
        logits = self.logits(torch.stack(states)).cpu()

        gaps = []
        for request, step, state, row in zip(requests, agreed, states, logits, strict=True):
            if step < len(request.drafts) and state.isfinite().all():
                both = torch.tensor([request.drafts[step], stock_drafts[request.row][step]], device="cpu")
                gaps.append(shortfall(row.expand(2, -1), both))
        return sum(agreed) + len(gaps), gaps


def _read(reader: Reader, slots: Sequence[int]) -> tuple[Tensor, Tensor]:
    """It takes a view of each row, since on Ascend indexing by a tensor would copy the whole cache."""
    keys, values = zip(*(reader.row(*divmod(slot, reader.block_size)) for slot in slots), strict=True)
    return torch.stack(keys).cpu(), torch.stack(values).cpu()


def _common_length(ours: Sequence[int], stocks: Sequence[int]) -> int:
    return next((step for step, token in enumerate(ours) if token != stocks[step]), len(ours))
