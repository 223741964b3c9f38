"""From a projection's output to what attention takes: normed, rotated and contiguous."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _rotate_row(
    source, target, angles, weight, eps,
    HEADS: tl.constexpr, HEAD_STRIDE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, NORM: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr, TILE_REST: tl.constexpr,
):  # fmt: skip
    """A head is two halves that turn, then the rest. `angles` is HALF cosines, then as many sines."""
    half, rest = tl.arange(0, TILE_HALF), tl.arange(0, TILE_REST)
    cos = tl.load(angles + half, half < HALF, 0.0).to(tl.float32)[None, :]
    sin = tl.load(angles + HALF + half, half < HALF, 0.0).to(tl.float32)[None, :]
    for start in range(0, HEADS, TILE_HEADS):
        heads = start + tl.arange(0, TILE_HEADS)
        read, write = heads[:, None] * HEAD_STRIDE, heads[:, None] * DIM
        in_half = (heads[:, None] < HEADS) & (half[None, :] < HALF)
        first = tl.load(source + read + half[None, :], in_half, 0.0).to(tl.float32)
        second = tl.load(source + HALF + read + half[None, :], in_half, 0.0).to(tl.float32)
        if DIM > 2 * HALF:
            in_rest = (heads[:, None] < HEADS) & (rest[None, :] < DIM - 2 * HALF)
            others = tl.load(source + 2 * HALF + read + rest[None, :], in_rest, 0.0).to(tl.float32)
        if NORM:
            squares = tl.sum(first * first + second * second, 1)
            if DIM > 2 * HALF:
                squares += tl.sum(others * others, 1)
            scale = (1 / tl.sqrt(squares / DIM + eps))[:, None]
            first = first * scale * tl.load(weight + half, half < HALF, 0.0).to(tl.float32)[None, :]
            second = second * scale * tl.load(weight + HALF + half, half < HALF, 0.0).to(tl.float32)[None, :]
            if DIM > 2 * HALF:
                gain = tl.load(weight + 2 * HALF + rest, rest < DIM - 2 * HALF, 0.0).to(tl.float32)
                others = others * scale * gain[None, :]
        narrow = target.dtype.element_ty
        tl.store(target + write + half[None, :], (first * cos - second * sin).to(narrow), in_half)
        tl.store(target + HALF + write + half[None, :], (second * cos + first * sin).to(narrow), in_half)
        if DIM > 2 * HALF:
            tl.store(target + 2 * HALF + write + rest[None, :], others.to(narrow), in_rest)


@triton.jit(do_not_specialize=["query_positions", "key_positions", "num_queries", "num_keys"])
def rotate(
    query, keys, values, query_out, keys_out, values_out, query_positions, key_positions, cos_sin, q_weight, k_weight,
    num_queries, num_keys, query_stride, key_stride, value_stride, last_position, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    Q_NORM: tl.constexpr, K_NORM: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr, TILE_REST: tl.constexpr, TILE_VALUES: tl.constexpr,
):  # fmt: skip
    """An item is one position's queries, or its keys and values. The strides are those of the inputs' rows."""
    for item in range(tl.program_id(0), num_queries + num_keys, tl.num_programs(0)):
        if item < num_queries:
            position = tl.minimum(tl.load(query_positions + item), last_position)
            _rotate_row(
                query + item * query_stride, query_out + item * HEADS * DIM, cos_sin + position * 2 * HALF, q_weight,
                eps, HEADS, QUERY_HEAD_STRIDE, DIM, HALF, Q_NORM, TILE_HEADS, TILE_HALF, TILE_REST,
            )  # fmt: skip
        else:
            row = item - num_queries
            position = tl.minimum(tl.load(key_positions + row), last_position)
            _rotate_row(
                keys + row * key_stride, keys_out + row * KV_HEADS * DIM, cos_sin + position * 2 * HALF, k_weight,
                eps, KV_HEADS, DIM, DIM, HALF, K_NORM, TILE_HEADS, TILE_HALF, TILE_REST,
            )  # fmt: skip
            for start in range(0, KV_HEADS * DIM, TILE_VALUES):
                columns = start + tl.arange(0, TILE_VALUES)
                value = tl.load(values + row * value_stride + columns, columns < KV_HEADS * DIM)
                tl.store(values_out + row * KV_HEADS * DIM + columns, value, columns < KV_HEADS * DIM)
