"""One layer's attention for the length of a round: the context that it opened, and its tail so far."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from graph_proposer.round.attention.reader import Attended, Context, Reader
from graph_proposer.round.attention.tail import Tail
from graph_proposer.round.attention.window import Window


class LayerAttention:
    """Call it first with the fresh positions, and then with each drafted one.

    `start_tail` takes the fresh keys and values. The context starts at position `first` [num_reqs].
    A sliding window must be long enough to hold any tail.
    """

    # The first call sets these, for the round to write to the cache.
    fresh_keys: Tensor
    fresh_values: Tensor

    def __init__(
        self,
        reader: Reader,
        context: Context,
        start_tail: Callable[[Tensor, Tensor], Tail],
        sliding_window: int | None,
        first: Tensor,
    ) -> None:
        self._start_tail = start_tail
        self._tail: Tail | None = None
        self._read = open_context(reader, context, sliding_window, first)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        """Returns the attention. Tensors are [num_reqs, length, heads, dim], apart from the queries' `positions`."""
        if self._tail is None:
            self.fresh_keys, self.fresh_values = keys, values
            self._tail = self._start_tail(keys, values)
        else:
            self._tail = self._tail.extended(keys, values)
        return self._tail.attend(query, self._read(query, positions))


def open_context(
    reader: Reader, context: Context, sliding_window: int | None, first: Tensor
) -> Callable[[Tensor, Tensor], Attended]:
    """Returns a function of the queries and their positions. The context starts at position `first` [num_reqs]."""
    if sliding_window is not None:
        masking = reader if reader.masks_windows else reader.portable()
        return partial(_read_window, masking, context, sliding_window, first)
    read = reader.open(context)
    return lambda query, positions: read(query)


def _read_window(
    reader: Reader, context: Context, size: int, first: Tensor, query: Tensor, positions: Tensor
) -> Attended:
    """The reader is given the blocks that a window can reach, and where each query's window starts in them."""
    window = Window(size, reader.block_size)
    dropped = window.dropped(context.lengths)
    inside = context._replace(
        block_table=window.table(context.block_table, dropped),
        lengths=context.lengths - dropped,
        first_visible=positions - (first + dropped)[:, None] - size + 1,
    )
    return reader.open(inside)(query)
