"""Kernels that the lowering test must refuse. Like ours, they import Triton alone."""

import triton
import triton.language as tl


@triton.jit
def double(x, TILE: tl.constexpr):
    """It is sound while its tile fits a core's buffer."""
    tl.store(x + tl.arange(0, TILE), 2 * tl.load(x + tl.arange(0, TILE)))


@triton.jit
def gather(x, indices, TILE: tl.constexpr):
    tl.store(x + tl.arange(0, TILE), tl.load(x + TILE + tl.load(indices + tl.arange(0, TILE))))


@triton.jit
def mark(x, token, size, TILE: tl.constexpr):
    """The compiler turns this comparison of integers into a copy."""
    for start in range(0, size, TILE):
        ids = start + tl.arange(0, TILE)
        tl.store(x + ids, tl.where(ids == token, 0.0, float("-inf")), ids < size)
