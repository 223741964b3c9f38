"""Attention over the tail, merged with the context's.

A core waits at a barrier between most of its vector operations, however few elements they have. So an item takes as
many heads as fit the core's buffer, and a tile has no more rows than its part of the tail can hold.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _larger(a, b):
    """By default a maximum passes over NaN, and for that the cores check element by element."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _absorb(
    query, keys, values, count, num_kv_heads, largest, total, sums,
    STRIDE: tl.constexpr, DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KV: tl.constexpr, TILE_GROUP: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """Adds `count` rows to a running softmax. The rows after them may hold NaN, and are never loaded.

    `query` and `sums` are [heads, dim], and `largest` and `total` are [heads].
    """
    rows = tl.arange(0, TILE_ROWS)
    kv_heads, dims = tl.arange(0, TILE_KV)[None, :, None], tl.arange(0, TILE_DIM)[None, None, :]
    for start in range(0, count, TILE_ROWS):
        tile = (start + rows[:, None, None]) * STRIDE + kv_heads * DIM + dims
        wanted = (rows[:, None, None] < count - start) & (kv_heads < num_kv_heads) & (dims < DIM)
        key = _for_each_head(tl.load(keys + tile, wanted, 0.0), TILE_ROWS, TILE_KV, TILE_GROUP, TILE_DIM)
        scores = tl.sum(key * query[None, :, :], 2)  # [rows, heads]
        if TILE_ROWS > 1:  # the rows from `count` on get -1e30 or less. A comparison would run row by row
            scores += (_larger(rows.to(tl.float32) - (count - start - 1), 0.0) * -1e30)[:, None]
        best = _larger(largest, tl.reduce(scores, 0, _larger))
        weights, shrink = tl.exp(scores - best[None, :]), tl.exp(largest - best)
        total = total * shrink + tl.sum(weights, 0)
        value = _for_each_head(tl.load(values + tile, wanted, 0.0), TILE_ROWS, TILE_KV, TILE_GROUP, TILE_DIM)
        sums = sums * shrink[:, None] + tl.sum(value * weights[:, :, None], 0)
        largest = best
    return largest, total, sums


@triton.jit
def _for_each_head(x, ROWS: tl.constexpr, KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr):
    """Returns [rows, kv_heads, dim] as float32 [rows, heads, dim]. The cores' operations have three dimensions."""
    repeated = tl.broadcast_to(tl.reshape(x.to(tl.float32), [ROWS * KV, 1, DIM]), [ROWS * KV, GROUP, DIM])
    return tl.reshape(repeated, [ROWS, KV * GROUP, DIM])


@triton.jit(do_not_specialize=["num_items", "num_earlier", "num_newest", "lse_row_stride", "lse_head_stride"])
def attend(
    query, out, context_out, context_lse, context_lens,
    fresh_keys, fresh_values, num_visible, earlier_keys, earlier_values, newest_keys, newest_values,
    num_items, query_len, fresh_len, num_earlier, num_newest, room, lse_row_stride, lse_head_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, CAUSAL_NEWEST: tl.constexpr,
    TILE_FRESH: tl.constexpr, TILE_EARLIER: tl.constexpr, TILE_NEWEST: tl.constexpr,
    TILE_KV: tl.constexpr, TILE_GROUP: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """An item is the heads of one query that share a tile of KV heads.

    The tail is in three parts, each [num_reqs, rows, KV_HEADS, DIM]: the fresh positions, the earlier drafted ones,
    which have `room` rows, and the newest. The newest are copied after the earlier ones for the next launch, so no
    launch reads what it writes.
    """
    STRIDE: tl.constexpr = KV_HEADS * DIM
    KV_TILES: tl.constexpr = (KV_HEADS + TILE_KV - 1) // TILE_KV
    HEADS: tl.constexpr = TILE_KV * TILE_GROUP
    kv_heads, dims = tl.arange(0, TILE_KV), tl.arange(0, TILE_DIM)
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        row, first_kv_head = item // KV_TILES, item % KV_TILES * TILE_KV
        num_kv_heads = KV_HEADS - first_kv_head
        request, column = row // query_len, row % query_len
        fresh = request * fresh_len * STRIDE + first_kv_head * DIM
        earlier = request * room * STRIDE + first_kv_head * DIM
        newest = request * num_newest * STRIDE + first_kv_head * DIM
        num_fresh = tl.load(num_visible + request)
        if CAUSAL:
            num_fresh = tl.minimum(num_fresh, column + 1)
        newest_seen = num_newest
        if CAUSAL_NEWEST:
            newest_seen = column + 1
        # What was read from an empty context may be NaN, so none of its heads is loaded.
        in_context = tl.where(tl.load(context_lens + request) > 0, num_kv_heads, 0)

        for start in range(0, GROUP, TILE_GROUP):
            in_group = tl.arange(0, TILE_GROUP)
            heads = first_kv_head * GROUP + start + kv_heads[:, None] * GROUP + in_group[None, :]
            first = (row * KV_HEADS + first_kv_head) * GROUP + start
            tile = (first + kv_heads[:, None, None] * GROUP + in_group[None, :, None]) * DIM + dims[None, None, :]
            in_heads = (in_group[None, :, None] < GROUP - start) & (dims[None, None, :] < DIM)
            wanted = (kv_heads[:, None, None] < num_kv_heads) & in_heads
            q = tl.reshape(tl.load(query + tile, wanted, 0.0).to(tl.float32) * scale, [HEADS, TILE_DIM])

            # The context is the softmax's first key: its score is the log-sum-exp, and its value the output.
            has_lse = (kv_heads[:, None] < in_context) & (in_group[None, :] < GROUP - start)
            largest = tl.load(context_lse + row * lse_row_stride + heads * lse_head_stride, has_lse, -1e30)
            largest = tl.reshape(largest, [HEADS])
            sums = tl.load(context_out + tile, (kv_heads[:, None, None] < in_context) & in_heads, 0.0)
            sums = tl.reshape(sums.to(tl.float32), [HEADS, TILE_DIM])
            total = tl.full([HEADS], 1.0, tl.float32)
            largest, total, sums = _absorb(
                q, fresh_keys + fresh, fresh_values + fresh, num_fresh, num_kv_heads,
                largest, total, sums, STRIDE, DIM, TILE_FRESH, TILE_KV, TILE_GROUP, TILE_DIM,
            )  # fmt: skip
            largest, total, sums = _absorb(
                q, earlier_keys + earlier, earlier_values + earlier, num_earlier, num_kv_heads,
                largest, total, sums, STRIDE, DIM, TILE_EARLIER, TILE_KV, TILE_GROUP, TILE_DIM,
            )  # fmt: skip
            largest, total, sums = _absorb(
                q, newest_keys + newest, newest_values + newest, newest_seen, num_kv_heads,
                largest, total, sums, STRIDE, DIM, TILE_NEWEST, TILE_KV, TILE_GROUP, TILE_DIM,
            )  # fmt: skip
            merged = (sums / total[:, None]).to(out.dtype.element_ty)
            tl.store(out + tile, tl.reshape(merged, [TILE_KV, TILE_GROUP, TILE_DIM]), wanted)

        elements = tl.arange(0, TILE_KV * TILE_DIM)
        in_item = elements < tl.minimum(num_kv_heads, TILE_KV) * DIM
        for index in range(column, num_newest, query_len):  # a request's queries share the rows among them
            source, target = newest + index * STRIDE + elements, earlier + (num_earlier + index) * STRIDE + elements
            tl.store(earlier_keys + target, tl.load(newest_keys + source, in_item), in_item)
            tl.store(earlier_values + target, tl.load(newest_values + source, in_item), in_item)
