"""Attention over a paged context on a GPU, read where it lies, whatever the cache's strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 128  # about as many as a GPU runs at once; a small batch reaches it by splitting each context
MAX_SPLITS = 16
MAX_ELEMENTS = 2**31  # of the queries and of the block table, whose offsets are int32


# An eager round cuts the table where its longest context ends, so any width may come during a request.
@triton.jit(do_not_specialize=["table_stride"])  # type: ignore[untyped-decorator]
def _attend_to_split(  # type: ignore[no-untyped-def]
    query, keys, values, table, lengths, first_visible, out, lse,
    table_stride, block_stride, position_stride, head_stride, scale,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, SLIDES: tl.constexpr,
    PADDED_QUERIES: tl.constexpr, PADDED_DIM: tl.constexpr, PIECE: tl.constexpr,
):  # fmt: skip
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    item = row * tl.num_programs(1) + head
    queries, dims = tl.arange(0, PADDED_QUERIES), tl.arange(0, PADDED_DIM)
    tile, in_tile = queries[:, None] * DIM + dims, (queries < QUERIES)[:, None] & (dims < DIM)
    q = tl.load(query + item * QUERIES * DIM + tile, in_tile, 0.0)

    begin = 0
    if SLIDES:  # the first query's window starts first, and nothing before it is loaded
        starts = first_visible + row * (QUERIES // GROUP)
        begin = tl.maximum(tl.load(starts), 0)
        window_starts = tl.load(starts + queries // GROUP, queries < QUERIES, 0)

    # The splits share the real length, which the kernel reads on the device, so one graph serves every length.
    length = tl.load(lengths + row)
    share = tl.cdiv(tl.cdiv(tl.maximum(length - begin, 0), tl.num_programs(2)), PIECE) * PIECE
    end = tl.minimum(length, begin + (split + 1) * share)
    largest = tl.full([PADDED_QUERIES], -1e30, tl.float32)  # HIDDEN in round/attention/reader.py
    total = tl.zeros([PADDED_QUERIES], tl.float32)
    sums = tl.zeros([PADDED_QUERIES, PADDED_DIM], tl.float32)
    for start in range(begin + split * share, end, PIECE):
        positions = start + tl.arange(0, PIECE)
        live = positions < end
        blocks = tl.load(table + row * table_stride + positions // BLOCK_SIZE, live, 0).to(tl.int64)
        offsets = blocks * block_stride + positions % BLOCK_SIZE * position_stride + head.to(tl.int64) * head_stride
        where, wanted = offsets[:, None] + dims, live[:, None] & (dims < DIM)
        k, v = tl.load(keys + where, wanted, 0.0), tl.load(values + where, wanted, 0.0)
        scores = tl.where(live[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -1e30)
        if SLIDES:
            scores = tl.where(positions[None, :] >= window_starts[:, None], scores, -1e30)
        best = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - best[:, None]), tl.exp(largest - best)
        total = total * shrink + tl.sum(weights, 1)
        sums = sums * shrink[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        largest = best

    total = tl.maximum(total, 1.0)  # only an empty split has less
    result = item * tl.num_programs(2) + split
    tl.store(out + result * QUERIES * DIM + tile, sums / total[:, None], in_tile)
    tl.store(lse + result * QUERIES + queries, largest + tl.log(total), queries < QUERIES)


def _empty_results(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, *others: object
) -> tuple[Tensor, Tensor]:
    num_reqs, kv_heads, queries, dim = query.shape
    if (elements := max(query.numel(), table.numel())) > MAX_ELEMENTS:
        raise ValueError(f"Queries or a block table of {elements} elements pass the kernel's limit of {MAX_ELEMENTS}.")
    splits = max(1, min(MAX_SPLITS, PROGRAMS // (num_reqs * kv_heads), table.shape[1] * keys.shape[1] // 128))
    out = query.new_empty(num_reqs, kv_heads, splits, queries, dim, dtype=torch.float32)
    return out, out.new_empty(num_reqs, kv_heads, splits, queries, 1)


@torch.library.custom_op("graph_proposer_gpu::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    first_visible: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the attention [num_reqs, kv_heads, splits, queries, dim] over each split, and its log-sum-exp.

    `query` is [num_reqs, kv_heads, queries, dim]; `keys` and `values` are [blocks, block_size, kv_heads, dim].
    `first_visible` is [num_reqs, query_len]: where the sliding window of each query's position starts.
    """
    if keys.stride() != values.stride() or keys.stride(3) != 1:
        raise ValueError("Keys and values must share their strides, and a head's elements must be adjacent.")
    out, lse = _empty_results(query, keys, values, table)
    queries, dim = query.shape[2:]
    table = table.contiguous()
    starts = lengths[:, None] if first_visible is None else first_visible.contiguous()  # unread if absent
    _attend_to_split[out.shape[:3]](
        query.contiguous(), keys, values, table, lengths, starts, out, lse, table.stride(0), *keys.stride()[:3], scale,
        QUERIES=queries, GROUP=queries // starts.shape[1], DIM=dim, BLOCK_SIZE=keys.shape[1], PIECE=32,
        SLIDES=first_visible is not None,
        # tl.dot takes powers of two, from 16 up.
        PADDED_QUERIES=max(16, triton.next_power_of_2(queries)), PADDED_DIM=max(16, triton.next_power_of_2(dim)),
    )  # fmt: skip
    return out, lse


paged_attention.register_fake(_empty_results)
