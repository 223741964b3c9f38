"""Credits accepted drafts to the round that drafted them. What it returns never depends on timing."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from graph_proposer.round.readback import Copier, Copy
from graph_proposer.serving.stock import StepRequests

_NO_ROUND = -1


class _Step(NamedTuple):
    """One step of the target, and the round that followed it."""

    number: int  # of that round
    had_graph: bool
    new_slots: list[int]  # those that were given to another request since the last step
    slots: NDArray[np.intp]  # [num_reqs], as are the rest
    verified_drafts: NDArray[np.bool_]
    num_sampled: Copy
    replaced: Copy | None  # above 0 where lookup replaced the round's drafts


class Tally:
    """Rows change order between steps, and a request may sit some steps out. So drafts are followed by request slot.

    A row counts if it is verified within `lag` rounds, and a step's counts are read `lag` rounds after that step.
    """

    def __init__(self, max_num_reqs: int, head_steps: int, device: torch.device, lag: int) -> None:
        self._head_steps = head_steps  # any later drafts are lookup's
        self._lag = lag
        self._copier = Copier(max_num_reqs, device, depth=lag + 1)
        self._unread: deque[_Step] = deque()
        self._new_slots: set[int] = set()
        self._drafted_in = np.full(max_num_reqs, _NO_ROUND)  # by slot, as of the last step that was read
        # By round number.
        self._had_graph = Counter[int]()
        self._rows = Counter[int]()
        self._accepted = Counter[int]()

    def add_request(self, slot: int) -> None:
        self._new_slots.add(slot)

    def note_round(self, number: int, requests: StepRequests, replaced: Copy | None, *, had_graph: bool) -> None:
        slots, num_sampled = requests.slots_on_host.copy(), self._copier.start(requests.num_sampled)
        step = _Step(number, had_graph, list(self._new_slots), slots, requests.verified_drafts, num_sampled, replaced)
        self._unread.append(step)
        self._new_slots.clear()
        self._read_up_to(number - self._lag)

    def take(self, rounds: range) -> NDArray[np.int64]:
        """Returns [3, rounds]: 1 if the round had a graph, its rows, and their accepted drafts.

        The last of `rounds` must be at least twice the lag in the past. Earlier rounds are forgotten.
        """
        self._read_up_to(rounds.stop - 1 + self._lag)
        counters = self._had_graph, self._rows, self._accepted
        counts = np.array([[counter[number] for number in rounds] for counter in counters], np.int64)
        for counter in counters:
            for number in [number for number in counter if number < rounds.stop]:
                del counter[number]
        return counts

    def _read_up_to(self, number: int) -> None:
        while self._unread and self._unread[0].number <= number:
            self._read(self._unread.popleft())

    def _read(self, step: _Step) -> None:
        self._drafted_in[step.new_slots] = _NO_ROUND
        drafted_in = self._drafted_in[step.slots]
        num_sampled = step.num_sampled.result()
        counts = step.verified_drafts & (num_sampled > 0) & (drafted_in >= max(step.number - self._lag, 0))
        for number in set(drafted_in[counts].tolist()):
            accepted = np.minimum(num_sampled[counts & (drafted_in == number)] - 1, self._head_steps)
            self._rows[number] += len(accepted)
            self._accepted[number] += int(accepted.sum())

        self._had_graph[step.number] = step.had_graph
        self._drafted_in[step.slots] = step.number if step.had_graph else _NO_ROUND
        if step.replaced:
            self._drafted_in[step.slots[step.replaced.result() > 0]] = _NO_ROUND
