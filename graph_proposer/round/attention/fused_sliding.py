"""Sliding windows on Ascend, read in place by two calls.

The layer's reader takes the blocks that every query of the round sees whole, with no mask. Our kernel adds the edge:
the positions from each query's own start up to those blocks.

CANN's band mode is not used. It places a window by a length, and the round's depend on a count that only the device
has. It also multiplies the masked slots of a tile of 512, so NaN in a freed block would reach the result.
"""

import math
from functools import cached_property, partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from graph_proposer.kernels.npu import window as kernels
from graph_proposer.round.attention.reader import Attended, Context, Read, Reader, softmax_scale
from graph_proposer.round.attention.sliding import CutLengths, ReadAt, SlidingContext, SlidingWindow

TILE_ENTRIES = 1024  # of a block table
# The elements of a tile of queries, and of a tile of keys. With what is computed from them they fit a core's buffer.
TILE_QUERY_ELEMENTS = 4096
TILE_KEY_ELEMENTS = 8192


class FusedSlidingContext(SlidingContext):
    """`cores` is the number of the device's vector cores."""

    def __init__(self, context: Context, window: SlidingWindow, dropped: Tensor, cores: int) -> None:
        super().__init__(context, window, dropped)
        self._cores = cores

    def open(self, reader: Reader) -> ReadAt:
        if reader.masks_windows:
            return super().open(reader)
        return partial(self._read, reader, reader.open(self._common))

    @cached_property
    def _common(self) -> Context:
        """Returns the blocks that every query of the round sees whole."""
        context, window = self._context, self._window
        num_reqs, width = context.block_table.shape
        common_width = max(1, cdiv(window.common_reach, window.block_size))
        table = context.block_table.new_empty(num_reqs, common_width)
        lengths = torch.empty_like(context.lengths)
        kernels.common_blocks[(min(self._cores, num_reqs),)](
            context.block_table, context.lengths, table, lengths,
            num_reqs, width, context.block_table.stride(0), common_width, window.common_reach,
            BLOCK_SIZE=window.block_size, TILE=TILE_ENTRIES,
        )  # fmt: skip
        cut = window.common_host_lengths
        host_lengths = CutLengths(cut(context.host_lengths), cut)
        return context._replace(block_table=table, lengths=lengths, host_lengths=host_lengths)

    def _read(self, reader: Reader, read_common: Read, query: Tensor, positions: Tensor) -> Attended:
        num_reqs, query_len, heads, dim = query.shape
        kv_heads = reader.keys.shape[2]
        group = heads // kv_heads
        common = read_common(query)
        result = Attended(query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32))

        tile_dim = next_power_of_2(dim)
        tile_rows = max(16, TILE_QUERY_ELEMENTS // tile_dim)  # tl.dot takes at least 16
        tile_queries = min(next_power_of_2(query_len), max(1, tile_rows // next_power_of_2(group)))
        tile_heads = min(tile_rows, max(next_power_of_2(group), 16 // tile_queries))
        num_items = num_reqs * kv_heads * cdiv(query_len, tile_queries) * cdiv(group, tile_heads)
        table = self._context.block_table
        block_stride, position_stride, head_stride, _ = reader.keys.stride()  # the values have the same
        # A kernel that multiplies matrices runs a program on each cube core, which has two vector cores.
        kernels.add_edge[(min(cdiv(self._cores, 2), num_items),)](
            query.contiguous(), positions.contiguous(), reader.keys, reader.values, table, self._context.lengths,
            self._dropped, self._common.lengths, common.out.contiguous(), common.lse, *result,
            num_items, table.stride(0), self._window.size, *common.lse.stride(), softmax_scale(dim),
            QUERY_LEN=query_len, KV_HEADS=kv_heads, GROUP=group, DIM=dim, BLOCK_SIZE=reader.block_size,
            BLOCK_STRIDE=block_stride, POSITION_STRIDE=position_stride, HEAD_STRIDE=head_stride,
            TILE_QUERIES=tile_queries, TILE_HEADS=tile_heads, TILE_DIM=tile_dim,
            TILE_KEYS=math.gcd(reader.block_size, TILE_KEY_ELEMENTS // tile_dim),
        )  # fmt: skip
        return result
