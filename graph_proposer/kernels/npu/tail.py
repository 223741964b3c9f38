"""Attention over the tail, merged with the context's."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _absorb(
    query, keys, values, count, largest, total, sums,
    STRIDE: tl.constexpr, DIM: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """Add `count` rows to a running softmax. The rows after them may hold NaN, and are never loaded."""
    dims = tl.arange(0, TILE_DIM)
    for start in range(0, count, TILE_ROWS):
        rows = start + tl.arange(0, TILE_ROWS)
        tile, wanted = rows[:, None] * STRIDE + dims[None, :], (rows[:, None] < count) & (dims[None, :] < DIM)
        key, value = (
            tl.load(keys + tile, wanted, 0.0).to(tl.float32),
            tl.load(values + tile, wanted, 0.0).to(tl.float32),
        )
        hidden = tl.where(rows.to(tl.float32) < count, 0.0, -1e30)  # the cores compare integers one at a time
        scores = tl.sum(query[:, None, :] * key[None, :, :], 2) + hidden[None, :]
        best = tl.maximum(largest, tl.max(scores, 1), tl.PropagateNan.ALL)  # the default checks row by row
        weights, shrink = tl.exp(scores - best[:, None]), tl.exp(largest - best)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.sum(weights[:, :, None] * value[None, :, :], 1)
        largest = best
    return largest, total, sums


@triton.jit(do_not_specialize=["num_items", "num_earlier", "num_newest", "lse_row_stride", "lse_head_stride"])
def attend(
    query, out, context_out, context_lse, context_lens,
    fresh_keys, fresh_values, num_visible, earlier_keys, earlier_values, newest_keys, newest_values,
    num_items, query_len, fresh_len, num_earlier, num_newest, room, lse_row_stride, lse_head_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, CAUSAL_NEWEST: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """An item is the heads of one query that share a KV head.

    The tail is in three parts, each [num_reqs, rows, KV_HEADS, DIM]: the fresh positions, the earlier drafted ones,
    which have `room` rows, and the newest. The newest are copied after the earlier ones for the next launch, so no
    launch reads what it writes.
    """
    STRIDE: tl.constexpr = KV_HEADS * DIM
    dims = tl.arange(0, TILE_DIM)
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        row, kv_head = item // KV_HEADS, item % KV_HEADS
        request, column = row // query_len, row % query_len
        fresh = request * fresh_len * STRIDE + kv_head * DIM
        earlier = request * room * STRIDE + kv_head * DIM
        newest = request * num_newest * STRIDE + kv_head * DIM
        num_fresh = tl.load(num_visible + request)
        if CAUSAL:
            num_fresh = tl.minimum(num_fresh, column + 1)
        newest_seen = num_newest
        if CAUSAL_NEWEST:
            newest_seen = column + 1
        # What was read from an empty context may be NaN, so none of its heads is loaded.
        context_heads = tl.where(tl.load(context_lens + request) > 0, GROUP, 0)

        for start in range(0, GROUP, TILE_HEADS):
            heads = start + tl.arange(0, TILE_HEADS)
            tile, in_head = item * GROUP * DIM + heads[:, None] * DIM + dims[None, :], dims[None, :] < DIM
            wanted = (heads[:, None] < GROUP) & in_head
            q = tl.load(query + tile, wanted, 0.0).to(tl.float32) * scale

            # The context is the softmax's first key: its score is the log-sum-exp, and its value the output.
            lse = context_lse + row * lse_row_stride + kv_head * GROUP * lse_head_stride
            largest = tl.load(lse + heads * lse_head_stride, heads < context_heads, -1e30)
            sums = tl.load(context_out + tile, (heads[:, None] < context_heads) & in_head, 0.0).to(tl.float32)
            total = tl.full([TILE_HEADS], 1.0, tl.float32)
            largest, total, sums = _absorb(
                q, fresh_keys + fresh, fresh_values + fresh, num_fresh,
                largest, total, sums, STRIDE, DIM, TILE_ROWS, TILE_DIM,
            )  # fmt: skip
            largest, total, sums = _absorb(
                q, earlier_keys + earlier, earlier_values + earlier, num_earlier,
                largest, total, sums, STRIDE, DIM, TILE_ROWS, TILE_DIM,
            )  # fmt: skip
            largest, total, sums = _absorb(
                q, newest_keys + newest, newest_values + newest, newest_seen,
                largest, total, sums, STRIDE, DIM, TILE_ROWS, TILE_DIM,
            )  # fmt: skip
            tl.store(out + tile, (sums / total[:, None]).to(out.dtype.element_ty), wanted)

        for index in range(column, num_newest, query_len):  # a request's queries share the rows among them
            source, target = newest + index * STRIDE + dims, earlier + (num_earlier + index) * STRIDE + dims
            tl.store(earlier_keys + target, tl.load(newest_keys + source, dims < DIM), dims < DIM)
            tl.store(earlier_values + target, tl.load(newest_values + source, dims < DIM), dims < DIM)
