"""One layer's attention for the length of a round: the context that it opened, and its tail so far."""

from collections.abc import Callable

from torch import Tensor

from graph_proposer.round.attention.reader import Context, Reader
from graph_proposer.round.attention.sliding import ReadAt
from graph_proposer.round.attention.tail import Tail


class LayerAttention:
    """Call it first with the fresh positions, and then with each drafted one.

    `start_tail` takes the fresh keys and values. A sliding window must be long enough to hold any tail.
    """

    # The first call sets these, for the round to write to the cache.
    fresh_keys: Tensor
    fresh_values: Tensor

    def __init__(self, read: ReadAt, start_tail: Callable[[Tensor, Tensor], Tail]) -> None:
        self._read = read
        self._start_tail = start_tail
        self._tail: Tail | None = None

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        """Returns the attention. Tensors are [num_reqs, length, heads, dim], apart from the queries' `positions`."""
        if self._tail is None:
            self.fresh_keys, self.fresh_values = keys, values
            self._tail = self._start_tail(keys, values)
        else:
            self._tail = self._tail.extended(keys, values)
        return self._tail.attend(query, self._read(query, positions))


def open_whole(reader: Reader, context: Context) -> ReadAt:
    """Opens the context of a layer with no sliding window, whose queries see the same wherever they are."""
    read = reader.open(context)
    return lambda query, positions: read(query)
