"""The host's side of `history`: which scope a request has, and where its answer goes in the ring.

Everything here follows from the order of the requests alone, so all tensor-parallel ranks keep the same ring.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

from graph_proposer.kernels.lookup.arguments import DEPTH, NO_SCOPE, Answer, Ring
from graph_proposer.serving.stock import NewRequest, StockDraft

# Each search reads the part of the ring that is in use, so this bounds a round's work as well as the memory.
RING_TOKENS = 1 << 18
MAX_SCOPES = 1 << 16  # beyond that, the scope that was named longest ago loses its answers
_MAX_NUMBER = 2**31 - 1  # the ring holds a scope as an int32
_SHARED = b""  # the key of the scope that has no name


@dataclass(frozen=True)
class _Running:
    arrival: int
    prompt_length: int
    max_length: int


class History:
    def __init__(self, stock: StockDraft, k: int, *, is_shared: bool) -> None:
        self._stock = stock
        self._k = k
        self._is_shared = is_shared
        num_slots = len(stock.texts.tokens)
        self.ring = Ring(
            tokens=torch.empty(RING_TOKENS, dtype=torch.int32, device=stock.device),
            scopes=torch.empty(RING_TOKENS, dtype=torch.int32, device=stock.device),
            scope_of_slot=torch.empty(num_slots, dtype=torch.int32, device=stock.device),
            filled=0,
            cursor=0,
        )
        self._arrivals = count()
        self._running: dict[int, _Running] = {}  # by slot, as are the arrays
        self._max_lengths = np.zeros(num_slots, np.int32)
        self._scopes = np.zeros(num_slots, np.int32)
        self.forget()

    @torch.inference_mode()
    def forget(self) -> None:
        """Requests that are running lose their scope too, so that nothing from before this call is ever kept."""
        self.ring.tokens.fill_(-1)
        self.ring.scopes.fill_(NO_SCOPE)
        self.ring = self.ring._replace(filled=0, cursor=0)
        # A number is never used again, since the ring may still hold answers under it.
        self._numbers: OrderedDict[bytes, int] = OrderedDict()
        self._last_number = NO_SCOPE
        self._scopes.fill(NO_SCOPE)
        self._started: set[str] = set()  # the ids of the unfinished requests that began after this call
        self._has_new_scopes = True

    def add_request(self, request: NewRequest) -> None:
        if not request.is_resumed:
            self._started.add(request.id)
        scope = self._number_of(request.history_scope) if request.id in self._started else NO_SCOPE
        self._has_new_scopes |= scope != self._scopes[request.slot]
        self._scopes[request.slot] = scope
        self._max_lengths[request.slot] = request.prompt_length
        self._running[request.slot] = _Running(next(self._arrivals), request.prompt_length, request.max_length)

    def note_step(self, slots: NDArray[np.intp], max_lengths: NDArray[np.int32]) -> None:
        """Call it before each search. Both are [num_reqs]."""
        self._max_lengths[slots] = max_lengths
        if self._has_new_scopes:
            self._has_new_scopes = False
            self._stock.copy_to_device(self._scopes, out=self.ring.scope_of_slot)

    def make_room(self, finished: Mapping[str, int | None]) -> list[Answer]:
        """Returns where each answer goes. The host has only a bound on its length, and the device pads it to that."""
        self._started.difference_update(finished)
        finished_slots = [slot for slot in finished.values() if slot is not None]
        capacity = len(self.ring.tokens)
        answers = []
        room = capacity // 2  # for one step's answers, so that none of them lands on another
        for slot in sorted(finished_slots, key=lambda slot: self._running[slot].arrival):
            request, scope = self._running[slot], int(self._scopes[slot])
            start = max(0, request.prompt_length - DEPTH)
            stop = min(int(self._max_lengths[slot]), request.max_length, request.prompt_length + capacity // 8)
            size = stop - start + self._k  # so that no continuation reaches the next answer
            if scope != NO_SCOPE and stop > request.prompt_length and size <= room:
                room -= size
                answers.append(Answer(slot, scope, start, request.prompt_length, stop, self._take(size), size))
        return answers

    def _take(self, size: int) -> int:
        """Returns the place of that many positions. They are the oldest in the ring."""
        place, filled = self.ring.cursor, self.ring.filled
        if place + size > len(self.ring.tokens):
            filled = place
            place = 0
        self.ring = self.ring._replace(cursor=place + size, filled=max(filled, place + size))
        return place

    def _number_of(self, name: object) -> int:
        """Only a digest of the name is kept, so a long one takes no more memory."""
        if name is None and self._is_shared:
            key = _SHARED
        elif isinstance(name, str) and name:
            key = blake2b(name.encode(errors="surrogatepass"), digest_size=16).digest()
        else:
            return NO_SCOPE
        if key not in self._numbers:
            if self._last_number == _MAX_NUMBER:
                self.forget()
            if len(self._numbers) == MAX_SCOPES:
                self._numbers.popitem(last=False)
            self._last_number += 1
            self._numbers[key] = self._last_number
        self._numbers.move_to_end(key)
        return self._numbers[key]
