"""Reads small results from the device without ever waiting for it."""

from collections import deque
from collections.abc import Callable, Iterator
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


class Copy:
    """One copy from the device to the host. The device makes it when it gets to it.

    The values are int32 and never negative. So a buffer that was filled with -1 shows by itself whether its copy has
    arrived, and no event has to be recorded.
    """

    def __init__(self, values: Tensor, buffer: _Buffer, release: Callable[[_Buffer], None]) -> None:
        self._buffer = buffer
        self._release = release
        self._size = len(values)
        self._values: NDArray[np.int32] | None = None
        buffer.array.fill(_NOT_YET)
        buffer.tensor[: self._size].copy_(values, non_blocking=True)

    def poll(self) -> NDArray[np.int32] | None:
        """Returns the values if they have arrived."""
        if self._values is None:
            values = self._buffer.array[: self._size].copy()
            if _NOT_YET not in values:
                self._values = values
                self._release(self._buffer)
        return self._values

    def result(self) -> NDArray[np.int32]:
        """Returns the values, for a reader whose decisions must not depend on timing.

        Call it only once vLLM has had the output of a later step. It then has nothing to wait for.
        """
        if self.poll() is None:
            torch.accelerator.synchronize()
        values = self.poll()
        assert values is not None
        return values


class Copier:
    """Starts copies, into buffers that it uses again once they have been read."""

    def __init__(self, max_size: int, device: torch.device, depth: int = _USUAL_DEPTH) -> None:
        self._max_size = max_size
        self._pin_memory = device.type != "cpu"
        self._spare_buffers = [self._new_buffer() for _ in range(depth)]

    def start(self, values: Tensor) -> Copy:
        """`values` is [size]."""
        buffer = self._spare_buffers.pop() if self._spare_buffers else self._new_buffer()
        return Copy(values, buffer, self._spare_buffers.append)

    def _new_buffer(self) -> _Buffer:
        tensor = torch.empty(self._max_size, dtype=torch.int32, device="cpu", pin_memory=self._pin_memory)
        return _Buffer(tensor, tensor.numpy())


class Readback(Generic[NoteT]):
    """A queue of copies, for a reader that takes each one whenever it has arrived."""

    def __init__(self, max_size: int, device: torch.device) -> None:
        self._copier = Copier(max_size, device)
        self._under_way: deque[tuple[Copy, NoteT]] = deque()

    def send(self, values: Tensor, note: NoteT) -> Copy:
        """Starts to copy `values` [size]. `note` comes back with them."""
        copy = self._copier.start(values)
        self._under_way.append((copy, note))
        return copy

    def arrived(self) -> Iterator[tuple[NDArray[np.int32], NoteT]]:
        """Yields each copy that is complete, oldest first, and only once."""
        while self._under_way and (values := self._under_way[0][0].poll()) is not None:
            _, note = self._under_way.popleft()
            yield values, note
