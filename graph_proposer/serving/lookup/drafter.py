"""Lookup on top of whoever drafts. The rule itself is in the kernels.

The drafter always runs first, since its cache must stay up to date. It never learns that a draft was replaced or added,
because the next round feeds it the tokens that the target accepted.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.errors import cause
from graph_proposer.kernels.lookup import torch_lookup
from graph_proposer.kernels.lookup.arguments import CLASSES, NO_CLASS, Kernels, Rates, Rows, Search
from graph_proposer.reasons import Failure
from graph_proposer.round.counts import Counts
from graph_proposer.round.devices import device_of
from graph_proposer.round.readback import Copy
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.selfcheck.lookup import check_lookup
from graph_proposer.serving.lookup.history import History
from graph_proposer.serving.lookup.tally import LookupTally
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import NewRequest, StockDraft

_MAX_SCORE = 2**31 - 1  # a match's length and position are packed into one int32
HALF_LIFE = 1024  # in rounds, of the counts behind the confidences


class Lookup:
    def __init__(self, shortest_match: int, settings: Settings, stock: StockDraft, counts: Counts) -> None:
        self._settings = settings
        self._stock = stock
        self._counts = counts
        texts = stock.texts
        num_slots, max_model_len = texts.tokens.shape
        self.search = Search(texts.tokens, texts.lengths, shortest=shortest_match, vocab_size=texts.vocab_size)
        if max_model_len > (limit := _MAX_SCORE // (2 * self.search.depth + 2)):
            raise ValueError(f"With speculator_options.lookup, max_model_len is at most {limit}.")
        self.kernels: Kernels = torch_lookup
        self.history: History | None = None
        self._barred_slots: set[int] = set()
        self._drafts = texts.tokens.new_zeros(num_slots, settings.k, dtype=torch.int64)
        self._replaced_at = texts.tokens.new_zeros(num_slots)
        self._nothing_replaced = torch.zeros(num_slots, dtype=torch.int32, device="cpu")
        self._tally = LookupTally(num_slots, stock.device, async_scheduling=settings.async_scheduling)
        self._rounds = 0

    def load(self, *, gives_lengths: bool) -> StepDown | None:
        """Call it as the draft loads. vLLM has then made room for its logits, and counts whatever is allocated here."""
        tokens = self.search.tokens
        if self._stock.texts.has_placeholders:
            self.search = self.search._replace(barred=torch.zeros_like(tokens, dtype=torch.int8))
        if stored := self._stock.stored_logits():
            self.search = self.search._replace(
                logits=stored.values,
                logit_rows=stored.rows,
                vocab_size=min(self.search.vocab_size, stored.values.shape[2]),
                greedy_only=not stored.may_be_replaced,
            )
        if confidences := self._stock.confidences():
            counts, classes = tokens.new_zeros(2 * CLASSES, 2), tokens.new_full(self._drafts.shape, NO_CLASS)
            rates = Rates(counts, classes, confidences.values, corrects_head=not confidences.are_trained)
            self.search = self.search._replace(rates=rates)
        if gives_lengths:
            self.search = self.search._replace(num_to_verify=tokens.new_zeros(len(tokens)))
        if mode := self._settings.options.history:
            self.history = History(self._stock, self._settings.k, is_shared=mode == "shared")
        return self.use_triton() if device_of(self._settings.device_type).is_accelerator else None

    def use_triton(self) -> StepDown | None:
        """Ranks need not agree on this, since both implementations give the same drafts."""
        try:
            from graph_proposer.kernels.lookup import triton_lookup

            check_lookup(triton_lookup, self.with_history())
        except Exception as error:  # a compiler may raise anything
            because = f"lookup's Triton kernels failed: {cause(error)}"
            return StepDown(Failure.KERNELS, "plain torch for lookup", because)
        self.kernels = triton_lookup
        return None

    def with_history(self) -> Search:
        return self.search._replace(ring=self.history.ring) if self.history else self.search

    @torch.inference_mode()
    def forget(self) -> None:
        """Forgets all that earlier requests have taught."""
        if self.history:
            self.history.forget()
        if self.search.rates:
            self.search.rates.counts.zero_()

    def add_request(self, request: NewRequest) -> None:
        self._tally.add_request(request.slot, request.max_length)
        if self.history:
            self.history.add_request(request)
        if self.search.barred is None:
            return
        if request.slot in self._barred_slots:
            self._barred_slots.remove(request.slot)
            self.search.barred[request.slot].zero_()
        if (ends := barred_ends(request.find_placeholders(), self._settings.k)).any():
            self._barred_slots.add(request.slot)
            self._stock.copy_to_device(ends, out=self.search.barred[request.slot, : len(ends)])

    def requests_finished(self, slots: Mapping[str, int | None]) -> None:
        """Call it before other requests take those slots."""
        if self.history and (answers := self.history.make_room(slots)):
            self.kernels.remember(self.with_history(), answers)
        self._count_what_has_arrived()  # so that a server which now falls idle has counted its last steps

    def improve(self, step: TargetStep, head_drafts: Tensor) -> tuple[Tensor, Copy]:
        """Returns the drafts [num_reqs, k], and a copy [num_reqs] that is above 0 where the head's were replaced."""
        requests = self._stock.requests_of(step)
        drafts = self._drafts[: step.num_reqs]
        replaced_at = (self._replaced_at if step.num_drafts else self._nothing_replaced)[: step.num_reqs]
        if self.history:
            self.history.note_step(requests.slots_on_host, requests.max_lengths)
        if step.num_drafts:
            self._rounds += 1
            rows = Rows(
                slots=requests.slots,
                num_sampled=requests.num_sampled,
                num_rejected=requests.num_rejected,
                temperature=requests.temperature,
                longest=int(requests.max_lengths.max()),
                head_drafts=head_drafts[:, : step.num_drafts],
                drafts=drafts[:, : step.num_wanted],
                replaced_at=replaced_at,
                halves_counts=self._rounds % HALF_LIFE == 0,
            )
            self.kernels.look_up(self.with_history(), rows)
        replaced = self._tally.note_step(requests.slots_on_host, requests.verified_drafts, replaced_at)
        self._count_what_has_arrived()
        return drafts, replaced

    def _count_what_has_arrived(self) -> None:
        if count := self._tally.take():
            self._counts.lookup_rows(count)


def barred_ends(is_placeholder: NDArray[np.int8], k: int) -> NDArray[np.int8]:
    """Returns [prompt length], with 1 where one of the next k tokens is a placeholder. No match may end there."""
    ends = is_placeholder.copy()
    for ahead in range(1, k):
        ends[:-ahead] |= is_placeholder[ahead:]
    return ends
