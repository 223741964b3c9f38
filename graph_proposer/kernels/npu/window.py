"""The two parts of a sliding window: the blocks that every query sees whole, and the edge before them."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_reqs", "width", "table_stride", "common_width", "reach"])
def common_blocks(
    table, context_lens, common_table, common_lens, num_reqs, width, table_stride, common_width, reach,
    BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Stores what `SlidingWindow.common_lengths` returns, and the entries of the block table for those positions."""
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        length = tl.load(context_lens + request)
        first_whole = (tl.maximum(length - reach, 0) + BLOCK_SIZE - 1) // BLOCK_SIZE
        start = tl.minimum(first_whole * BLOCK_SIZE, length)
        tl.store(common_lens + request, length - start)
        skipped = start // BLOCK_SIZE
        for offset in range(0, common_width, TILE):
            columns = offset + tl.arange(0, TILE)
            entries = tl.load(table + request * table_stride + skipped + columns, columns < width - skipped, 0)
            tl.store(common_table + request * common_width + columns, entries, columns < common_width)


@triton.jit(
    do_not_specialize=["num_items", "table_stride", "window", "lse_request_stride", "lse_row_stride", "lse_head_stride"]
)
def add_edge(
    query, positions, keys, values, table, context_lens, dropped, common_lens, common_out, common_lse, out, lse,
    num_items, table_stride, window, lse_request_stride, lse_row_stride, lse_head_stride, scale,
    QUERY_LEN: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, POSITION_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """Merges the attention over the edge with that over the common blocks.

    An item is a tile of one request's queries, by a tile of the heads that share a KV head. No slot before the window
    of the item's first query is loaded. TILE_KEYS divides BLOCK_SIZE, so a tile of keys lies within one block.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    ROWS: tl.constexpr = TILE_QUERIES * TILE_HEADS
    QUERY_TILES: tl.constexpr = (QUERY_LEN + TILE_QUERIES - 1) // TILE_QUERIES
    HEAD_TILES: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    queries, heads = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_HEADS)
    slots, dims = tl.arange(0, TILE_KEYS), tl.arange(0, TILE_DIM)
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        request = item // (KV_HEADS * QUERY_TILES * HEAD_TILES)
        kv_head = item // (QUERY_TILES * HEAD_TILES) % KV_HEADS
        first_query = item // HEAD_TILES % QUERY_TILES * TILE_QUERIES
        first_in_group = item % HEAD_TILES * TILE_HEADS
        first_head = kv_head * GROUP + first_in_group
        num_queries = QUERY_LEN - first_query
        num_heads = GROUP - first_in_group

        first_row = (request * QUERY_LEN + first_query) * HEADS + first_head
        rows = first_row + queries[:, None] * HEADS + heads[None, :]
        tile = (first_row + queries[:, None, None] * HEADS + heads[None, :, None]) * DIM + dims[None, None, :]
        in_queries = (queries[:, None, None] < num_queries) & (dims[None, None, :] < DIM)
        in_tile = in_queries & (heads[None, :, None] < num_heads)
        q = tl.reshape(tl.load(query + tile, in_tile, 0.0), [ROWS, TILE_DIM])

        # The common blocks are the softmax's first key. If there are none, their result may be NaN, and is not loaded.
        common_len = tl.load(common_lens + request)
        common_heads = tl.where(common_len > 0, num_heads, 0)
        first_lse = request * lse_request_stride + first_query * lse_row_stride + first_head * lse_head_stride
        lses = common_lse + first_lse + queries[:, None] * lse_row_stride + heads[None, :] * lse_head_stride
        largest = tl.load(lses, (queries[:, None] < num_queries) & (heads[None, :] < common_heads), -1e30)
        largest = tl.reshape(largest, [ROWS])
        sums = tl.load(common_out + tile, in_queries & (heads[None, :, None] < common_heads), 0.0)
        sums = tl.reshape(sums.to(tl.float32), [ROWS, TILE_DIM])
        total = tl.full([ROWS], 1.0, tl.float32)

        # Each query's window starts one position after the last one's.
        first_start = tl.load(positions + request * QUERY_LEN + first_query) - tl.load(dropped + request) - window + 1
        end = tl.load(context_lens + request) - common_len
        begin = tl.minimum(tl.maximum(first_start, 0), end)
        for piece in range(begin // TILE_KEYS, (end + TILE_KEYS - 1) // TILE_KEYS):
            start = tl.maximum(piece * TILE_KEYS, begin)
            count = tl.minimum((piece + 1) * TILE_KEYS, end) - start
            block = tl.load(table + request * table_stride + start // BLOCK_SIZE).to(tl.int64)
            base = block * BLOCK_STRIDE + start % BLOCK_SIZE * POSITION_STRIDE + kv_head * HEAD_STRIDE
            offsets = slots[:, None] * POSITION_STRIDE + dims[None, :]
            wanted = (slots[:, None] < count) & (dims[None, :] < DIM)
            key = tl.load(keys + base + offsets, wanted, 0.0)
            value = tl.load(values + base + offsets, wanted, 0.0)

            # [TILE_QUERIES, TILE_KEYS]. They are compared as floats, since the cores compare integers one at a time.
            slot, column = slots.to(tl.float32)[None, :], queries.to(tl.float32)[:, None]
            hidden = tl.where(slot < count, 0.0, -1e30) + tl.where(slot - column >= first_start - start, 0.0, -1e30)
            scores = tl.reshape(tl.dot(q, tl.trans(key)), [TILE_QUERIES, TILE_HEADS, TILE_KEYS])
            scores = tl.reshape(scores * scale + hidden[:, None, :], [ROWS, TILE_KEYS])
            best = tl.maximum(largest, tl.max(scores, 1), tl.PropagateNan.ALL)
            weights, shrink = tl.exp(scores - best[:, None]), tl.exp(largest - best)
            total = total * shrink + tl.sum(weights, 1)
            sums = sums * shrink[:, None] + tl.dot(weights.to(value.dtype), value)
            largest = best

        merged = (sums / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + tile, tl.reshape(merged, [TILE_QUERIES, TILE_HEADS, TILE_DIM]), in_tile)
        in_rows = (queries[:, None] < num_queries) & (heads[None, :] < num_heads)
        tl.store(lse + rows, tl.reshape(largest + tl.log(total), [TILE_QUERIES, TILE_HEADS]), in_rows)
