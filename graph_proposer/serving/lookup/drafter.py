"""Lookup on top of whoever drafts. The rule itself is in the kernels.

The drafter always runs first, since its cache must stay up to date. It never learns that a draft was replaced,
because the next round feeds it the tokens that the target accepted.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.errors import cause
from graph_proposer.kernels.lookup.torch_lookup import Rows, Search, look_up
from graph_proposer.reasons import Failure
from graph_proposer.round.counts import Counts
from graph_proposer.round.devices import device_of
from graph_proposer.round.readback import Copy
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.selfcheck.lookup import check_lookup
from graph_proposer.serving.lookup.tally import LookupTally
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import NewRequest, StockDraft

_MAX_SCORE = 2**31 - 1  # a match's length and position are packed into one int32


class Lookup:
    def __init__(self, shortest_match: int, settings: Settings, stock: StockDraft, counts: Counts) -> None:
        self._settings = settings
        self._stock = stock
        self._counts = counts
        texts = stock.texts
        num_slots, max_model_len = texts.tokens.shape
        self.search = Search(
            tokens=texts.tokens,
            lengths=texts.lengths,
            barred=torch.zeros_like(texts.tokens, dtype=torch.int8) if texts.has_placeholders else None,
            shortest=shortest_match,
            vocab_size=texts.vocab_size,
            greedy_only=False,
            logits=None,
            logit_rows=None,
        )
        if max_model_len > (limit := _MAX_SCORE // (self.search.depth + 1)):
            raise ValueError(f"With speculator_options.lookup, max_model_len is at most {limit}.")
        self.look_up: Callable[[Search, Rows], None] = look_up
        self._barred_slots: set[int] = set()
        self._replaced_at = texts.tokens.new_zeros(num_slots)
        self._nothing_replaced = torch.zeros(num_slots, dtype=torch.int32, device="cpu")
        self._tally = LookupTally(num_slots, stock.device, async_scheduling=settings.async_scheduling)

    def load(self) -> StepDown | None:
        """Call it once the draft has loaded, and vLLM has made room for its logits."""
        stored = self._stock.stored_logits()
        if stored and stored.may_be_replaced:
            vocab_size = min(self.search.vocab_size, stored.values.shape[2])
            self.search = self.search._replace(logits=stored.values, logit_rows=stored.rows, vocab_size=vocab_size)
        elif stored:
            self.search = self.search._replace(greedy_only=True)
        return self.use_triton() if device_of(self._settings.device_type).is_accelerator else None

    def use_triton(self) -> StepDown | None:
        """Ranks need not agree on this, since both implementations give the same drafts."""
        try:
            from graph_proposer.kernels.lookup import triton_lookup

            check_lookup(triton_lookup.look_up, self.search)
        except Exception as error:  # a compiler may raise anything
            because = f"lookup's Triton kernels failed: {cause(error)}"
            return StepDown(Failure.KERNELS, "plain torch for lookup", because)
        self.look_up = triton_lookup.look_up
        return None

    def add_request(self, request: NewRequest) -> None:
        self._tally.add_request(request.slot, request.max_length)
        if self.search.barred is None:
            return
        if request.slot in self._barred_slots:
            self._barred_slots.remove(request.slot)
            self.search.barred[request.slot].zero_()
        if (ends := barred_ends(request.find_placeholders(), self._settings.k)).any():
            self._barred_slots.add(request.slot)
            self._stock.copy_to_device(ends, out=self.search.barred[request.slot, : len(ends)])

    def improve(self, step: TargetStep, drafts: Tensor) -> Copy:
        """Replaces rows of `drafts` [num_reqs, k] in place. Returns a copy [num_reqs] that is above 0 at those rows."""
        requests = self._stock.requests_of(step)
        replaced_at = (self._replaced_at if step.num_drafts else self._nothing_replaced)[: step.num_reqs]
        if step.num_drafts:
            rows = Rows(
                slots=requests.slots,
                num_sampled=requests.num_sampled,
                temperature=requests.temperature,
                longest=requests.longest,
                drafts=drafts[:, : step.num_drafts],
                replaced_at=replaced_at,
            )
            self.look_up(self.search, rows)
        replaced = self._tally.note_step(requests.slots_on_host, requests.verified_drafts, replaced_at)
        self.count_what_has_arrived()
        return replaced

    def count_what_has_arrived(self) -> None:
        if count := self._tally.take():
            self._counts.lookup_rows(count)


def barred_ends(is_placeholder: NDArray[np.int8], k: int) -> NDArray[np.int8]:
    """Returns [prompt length], with 1 where one of the next k tokens is a placeholder. No match may end there."""
    ends = is_placeholder.copy()
    for ahead in range(1, k):
        ends[:-ahead] |= is_placeholder[ahead:]
    return ends
