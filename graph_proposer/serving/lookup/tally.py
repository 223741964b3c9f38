"""Counts the looked-up drafts that vLLM counts as verified, so that the two counts give lookup's share."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.round.readback import Copy, Readback


class _Pending(NamedTuple):
    slots: NDArray[np.intp]  # [num_reqs]
    verified_drafts: NDArray[np.bool_]  # [num_reqs]: whether the step verified drafts of that request
    new_limits: dict[int, int]  # slot -> the length at which its text ends, for each request added since the last step


class LookupTally:
    """A request's last drafts are never verified, so drafts count only in the step that verifies them.

    Async scheduling also runs one step past the end of most requests, and vLLM discards that step. So there a step
    counts only once the request has been scheduled again. The exception is a step that gives the last token that the
    request may have, since the scheduler knows beforehand that nothing follows it.
    """

    def __init__(self, max_num_reqs: int, device: torch.device, *, async_scheduling: bool) -> None:
        self._async_scheduling = async_scheduling
        self._readback = Readback[_Pending](max_num_reqs, device)
        self._new_limits: dict[int, int] = {}
        # By request slot, as of the last step that has arrived.
        self._limit = np.zeros(max_num_reqs, np.int32)
        self._replaced_at = np.zeros(max_num_reqs, np.int32)
        self._unconfirmed = np.zeros(max_num_reqs, np.bool_)

    def add_request(self, slot: int, max_length: int) -> None:
        self._new_limits[slot] = max_length

    def note_step(self, slots: NDArray[np.intp], verified_drafts: NDArray[np.bool_], replaced_at: Tensor) -> Copy:
        """`replaced_at` [num_reqs] is the length of each text whose new drafts were looked up, and otherwise 0."""
        copy = self._readback.send(replaced_at, _Pending(slots.copy(), verified_drafts, self._new_limits))
        self._new_limits = {}
        return copy

    def take(self) -> int:
        """Returns how many looked-up drafts were verified in the steps that have arrived since the last call."""
        return sum(self._count(step, replaced_at) for replaced_at, step in self._readback.arrived())

    def _count(self, step: _Pending, replaced_at: NDArray[np.int32]) -> int:
        for slot, limit in step.new_limits.items():
            self._limit[slot] = limit
            self._replaced_at[slot] = 0
            self._unconfirmed[slot] = False
        earlier = self._replaced_at[step.slots]
        verified = step.verified_drafts & (earlier > 0)
        may_be_discarded = verified & (earlier != self._limit[step.slots] - 1) & self._async_scheduling
        count = self._unconfirmed[step.slots].sum() + verified.sum() - may_be_discarded.sum()
        self._unconfirmed[step.slots] = may_be_discarded
        self._replaced_at[step.slots] = replaced_at
        return int(count)
