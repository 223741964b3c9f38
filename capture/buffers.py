"""Input tensors whose addresses never change."""

from typing import Generic

from graph_proposer.capture.backend import BuffersT


class StaticBuffers(Generic[BuffersT]):
    """One allocation for the largest batch, in a named tuple whose tensors have a row for each request.

    Every bucket's graph reads the leading rows of the same memory, so inputs are filled in place and never rebound.
    """

    def __init__(self, largest: BuffersT) -> None:
        self._largest = largest
        self._views: dict[int, BuffersT] = {}

    def rows(self, count: int) -> BuffersT:
        # Slicing costs as much as a small copy, so each size is sliced once.
        if count not in self._views:
            self._views[count] = type(self._largest)(*(tensor[:count] for tensor in self._largest))
        return self._views[count]
