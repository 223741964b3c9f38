"""The context of layers with a sliding window. Its start moves with each query, and vLLM frees the blocks behind it."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from graph_proposer.round.attention.reader import Attended, Context, Reader
from graph_proposer.round.attention.window import Lengths, Window

# Takes a query [num_reqs, query_len, heads, dim] and its positions [num_reqs, query_len], which are consecutive.
ReadAt = Callable[[Tensor, Tensor], Attended]


class SlidingWindow(NamedTuple):
    size: int  # how many positions a query sees, its own included
    k: int
    block_size: int

    @property
    def common_reach(self) -> int:
        """Returns how many of a context's last positions every query sees. A round has at most 2k + 2 after them."""
        return self.size - (2 * self.k + 2)

    def common_lengths(self, context_lens: Lengths) -> Lengths:
        """Returns the length of each context from the first block on that every query of a round sees whole.

        It does not depend on how many drafts were rejected, so the host knows it too.
        """
        most = self.common_reach - (self.common_reach - context_lens) % self.block_size
        lengths: Lengths = context_lens.clip(max=most).clip(min=0)
        return lengths

    def common_host_lengths(self, context_lens: list[int]) -> list[int]:
        lengths: list[int] = self.common_lengths(np.array(context_lens, np.int32)).tolist()
        return lengths


class CutLengths(list[int]):
    """Host lengths with the function that made them of the round's. A graph calls it again before each replay."""

    def __init__(self, lengths: list[int], cut: Callable[[list[int]], list[int]]) -> None:
        super().__init__(lengths)
        self.cut = cut


class SlidingContext:
    """One round's context, for all the layers that have the same window and the same block table.

    `dropped` [num_reqs] is the position at which the context's table starts.
    """

    def __init__(self, context: Context, window: SlidingWindow, dropped: Tensor) -> None:
        self._context = context
        self._window = window
        self._dropped = dropped

    def open(self, reader: Reader) -> ReadAt:
        """A reader that cannot mask a window leaves the read to its portable one, which gathers the window."""
        masking = reader if reader.masks_windows else reader.portable()
        reachable, offsets = self._reachable
        return lambda query, positions: masking.open(reachable._replace(first_visible=positions - offsets))(query)

    @cached_property
    def _reachable(self) -> tuple[Context, Tensor]:
        """Returns the blocks that any query sees, and [num_reqs, 1]: a query's position less its start among them."""
        context = self._context
        blocks = Window(self._window.size, self._window.block_size)
        behind = blocks.dropped(context.lengths)
        reachable = context._replace(
            block_table=blocks.table(context.block_table, behind), lengths=context.lengths - behind
        )
        return reachable, (self._dropped + behind + (self._window.size - 1))[:, None]
