"""Two RMS norms whose results lie side by side, as a head takes its embedding and its hidden state."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _norm_row(source, weight, target, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    squares = tl.full([TILE], 0.0, tl.float32)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        x = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
        squares += x * x
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / WIDTH + eps)
    for start in range(0, WIDTH, TILE):
        columns = start + tl.arange(0, TILE)
        x = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
        gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.store(target + columns, (x * scale * gain).to(target.dtype.element_ty), columns < WIDTH)


@triton.jit(do_not_specialize=["num_rows", "last_left_row"])
def joined_norms(
    left, left_weight, right, right_weight, left_rows, out, num_rows, last_left_row, eps,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, LOOKS_UP: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """An item is one side of one row. With LOOKS_UP, `left` is a table, and `left_rows` says which rows to take."""
    for item in range(tl.program_id(0), 2 * num_rows, tl.num_programs(0)):
        row = item // 2
        if item % 2 == 0:
            if LOOKS_UP:  # a padded row may hold any token
                source = left + tl.minimum(tl.maximum(tl.load(left_rows + row), 0), last_left_row).to(tl.int64) * LEFT
            else:
                source = left + row * LEFT
            _norm_row(source, left_weight, out + row * (LEFT + RIGHT), eps, LEFT, TILE)
        else:
            _norm_row(right + row * RIGHT, right_weight, out + row * (LEFT + RIGHT) + LEFT, eps, RIGHT, TILE)
