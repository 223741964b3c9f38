"""The rule of torch_lookup.py in two launches, for GPUs and Ascend.

To suit Ascend's compiler, vectors are 32 bits wide and contiguous, and no mask depends on what was loaded.
"""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:  # Ascend's compiler is tested where there is no torch
    from graph_proposer.kernels.lookup.torch_lookup import Rows, Search

PROGRAMS = 128  # a small batch reaches about as many by splitting each text
MAX_SPLITS = 32
BLOCK = 2048


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def scan(  # type: ignore[no-untyped-def]
    tokens, lengths, barred, slots, best, width, splits,
    DEPTH: tl.constexpr, HAS_BARRED: tl.constexpr, BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Stores the best match among this program's blocks, as its length * width + its end."""
    row, split = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    text, length = tokens + slot * width, tl.minimum(tl.load(lengths + slot), width)
    scores = tl.zeros([BLOCK], tl.int32)
    for start in range(split * BLOCK, length, splits * BLOCK):
        ends = start + tl.arange(0, BLOCK)
        alive = tl.full([BLOCK], 1, tl.int32)
        if HAS_BARRED:
            alive = 1 - tl.load(barred + slot * width + ends, ends < length, 1).to(tl.int32)
        matched = tl.zeros([BLOCK], tl.int32)
        for back in range(1, tl.minimum(DEPTH + 1, length)):
            earlier = tl.load(text - back + ends, (ends >= back) & (ends < length), -1)
            alive = tl.where(earlier == tl.load(text + length - back), alive, 0)
            matched += alive
        scores = tl.maximum(scores, matched * width + tl.minimum(ends, length - 1))
    tl.store(best + row * MAX_SPLITS + split, tl.max(scores, 0))


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["splits", "steps", "row_stride", "step_stride", "logits_row_stride", "logits_step_stride"]
)
def replace(  # type: ignore[no-untyped-def]
    tokens, lengths, slots, num_sampled, temperature, best, drafts, replaced_at, logits, logit_rows,
    width, splits, steps, row_stride, step_stride, shortest, vocab_size, logits_row_stride, logits_step_stride,
    GREEDY_ONLY: tl.constexpr, HAS_LOGITS: tl.constexpr, MAPS_ROWS: tl.constexpr,
    BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Each program replaces one draft token."""
    row, step = tl.program_id(0), tl.program_id(1)
    slot, columns = tl.load(slots + row).to(tl.int64), tl.arange(0, MAX_SPLITS)
    score = tl.max(tl.load(best + row * MAX_SPLITS + columns, columns < splits, 0), 0)
    end = score % width
    following = tokens + slot * width + end
    length = tl.minimum(tl.load(lengths + slot), width)
    period = tl.maximum(length - end, 1)
    highest = 0
    for offset in range(tl.minimum(steps, period)):
        highest = tl.maximum(highest, tl.load(following + offset))

    samples = tl.load(temperature + slot) != 0
    use = (score // width >= shortest) & (tl.load(num_sampled + row) > 0) & (highest < vocab_size)
    if GREEDY_ONLY:
        use = use & (tl.load(temperature + slot) == 0)
    if step == 0:
        tl.store(replaced_at + row, tl.where(use, length, 0))
    if use:
        token = tl.load(following + step % period)
        tl.store(drafts + row * row_stride + step * step_stride, token)
        if HAS_LOGITS:
            logit_row = tl.load(logit_rows + slot).to(tl.int64) if MAPS_ROWS else slot
            if samples & (logit_row >= 0):
                stored = logits + logit_row * logits_row_stride + step * logits_step_stride
                for start in range(0, vocab_size, BLOCK):
                    offsets = tl.arange(0, BLOCK)
                    # Ascend selects by integers one element at a time. As floats, offsets in a block are exact.
                    is_token = offsets.to(tl.float32) == (token - start).to(tl.float32)
                    ids = start + offsets
                    tl.store(stored + ids, tl.where(is_token, 0.0, float("-inf")), ids < vocab_size)


def look_up(search: "Search", rows: "Rows") -> None:
    num_reqs, steps = rows.drafts.shape
    width = search.tokens.shape[1]
    splits = max(1, min(MAX_SPLITS, PROGRAMS // num_reqs, -(-rows.longest // BLOCK)))
    best = search.tokens.new_empty(num_reqs, MAX_SPLITS)
    # A kernel does not read the stand-in for a tensor that is absent.
    barred, logits, logit_rows = (best if x is None else x for x in (search.barred, search.logits, search.logit_rows))
    # The arguments are laid out as in the kernels' signatures.
    scan[num_reqs, splits](
        search.tokens, search.lengths, barred, rows.slots, best, width, splits,
        DEPTH=search.depth, HAS_BARRED=search.barred is not None, BLOCK=BLOCK, MAX_SPLITS=MAX_SPLITS,
    )  # fmt: skip
    replace[num_reqs, steps](
        search.tokens, search.lengths, rows.slots, rows.num_sampled, rows.temperature, best,
        rows.drafts, rows.replaced_at, logits, logit_rows,
        width, splits, steps, *rows.drafts.stride(), search.shortest, search.vocab_size, *logits.stride()[:2],
        GREEDY_ONLY=search.greedy_only, HAS_LOGITS=search.logits is not None, MAPS_ROWS=search.logit_rows is not None,
        BLOCK=BLOCK, MAX_SPLITS=MAX_SPLITS,
    )  # fmt: skip
