"""The gate on attention's output, which lies between the queries in the projection's output."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def gated(
    x, gate, out, num_rows, row_stride,
    HEADS: tl.constexpr, HEAD_STRIDE: tl.constexpr, DIM: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr,
):  # fmt: skip
    """An item is one position. The strides are the gate's."""
    dims = tl.arange(0, TILE_DIM)[None, :]
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        for start in range(0, HEADS, TILE_HEADS):
            heads = start + tl.arange(0, TILE_HEADS)[:, None]
            tile, wanted = row * HEADS * DIM + heads * DIM + dims, (heads < HEADS) & (dims < DIM)
            logit = tl.load(gate + row * row_stride + heads * HEAD_STRIDE + dims, wanted, 0.0).to(tl.float32)
            product = tl.load(x + tile, wanted, 0.0).to(tl.float32) / (1 + tl.exp(-logit))
            tl.store(out + tile, product.to(out.dtype.element_ty), wanted)
