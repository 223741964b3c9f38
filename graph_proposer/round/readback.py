"""Reads small results from the device without ever waiting for it."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NoteT = TypeVar("NoteT")

_NOT_YET = -1
_USUAL_DEPTH = 4  # the host is seldom more steps than this ahead of the device


class _Buffer(NamedTuple):
    tensor: Tensor
    array: NDArray[np.int32]  # the same memory


class Readback(Generic[NoteT]):
    """A queue of copies from the device to the host. The device makes each copy when it gets to it.

    The values are int32 and never negative. So a buffer that was filled with -1 shows by itself whether its copy has
    arrived, and no event has to be recorded.
    """

    def __init__(self, max_size: int, device: torch.device) -> None:
        self._max_size = max_size
        self._pin_memory = device.type != "cpu"
        self._under_way: deque[tuple[_Buffer, int, NoteT]] = deque()
        self._spare_buffers = [self._new_buffer() for _ in range(_USUAL_DEPTH)]

    def send(self, values: Tensor, note: NoteT) -> None:
        """Starts to copy `values` [size]. `note` comes back with them."""
        buffer = self._spare_buffers.pop() if self._spare_buffers else self._new_buffer()
        buffer.array.fill(_NOT_YET)
        buffer.tensor[: len(values)].copy_(values, non_blocking=True)
        self._under_way.append((buffer, len(values), note))

    def arrived(self) -> Iterator[tuple[NDArray[np.int32], NoteT]]:
        """Yields each copy that is complete, oldest first, and only once."""
        while self._under_way:
            buffer, size, note = self._under_way[0]
            values = buffer.array[:size].copy()
            if _NOT_YET in values:
                return
            self._under_way.popleft()
            self._spare_buffers.append(buffer)
            yield values, note

    def _new_buffer(self) -> _Buffer:
        tensor = torch.empty(self._max_size, dtype=torch.int32, device="cpu", pin_memory=self._pin_memory)
        return _Buffer(tensor, tensor.numpy())
