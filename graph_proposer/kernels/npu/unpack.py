"""Unpacks the target's tokens into a row for each request. It does what round/fresh.py does, in one launch."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_reqs"])
def unpack(
    spans, dropped, next_tokens, packed_tokens, packed_slots, packed_states,
    tokens, states, positions, slots, num_visible, last, ahead, context_lens, num_reqs,
    K: tl.constexpr, SHIFT: tl.constexpr, STATES_WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = K + 1
    LENGTH: tl.constexpr = K + 2 - SHIFT
    last_packed = num_reqs * WIDTH - 1
    for request in range(tl.program_id(0), num_reqs, tl.num_programs(0)):
        start = tl.load(spans + 4 * request)
        query_len = tl.load(spans + 4 * request + 1) - start
        committed = tl.load(spans + 4 * request + 2) - query_len
        survivors = query_len - tl.load(spans + 4 * request + 3)
        newest = tl.maximum(survivors - SHIFT, 0)
        next_token = tl.load(next_tokens + request).to(tl.int32)

        tl.store(context_lens + request, tl.maximum(committed - tl.load(dropped + request), 0))
        tl.store(num_visible + request, newest + 1)
        tl.store(last + request, request * LENGTH + newest)
        for column in range(LENGTH):
            token = tl.load(packed_tokens + tl.minimum(start + column + SHIFT, last_packed))
            tl.store(tokens + request * LENGTH + column, tl.where(column < newest, token, next_token).to(tl.int64))
            tl.store(positions + request * LENGTH + column, committed + column)
        for column in range(WIDTH):
            row = tl.minimum(start + column, last_packed)
            tl.store(slots + request * WIDTH + column, tl.where(column < survivors, tl.load(packed_slots + row), -1))
        for step in range(K):
            tl.store(ahead + step * num_reqs + request, committed + newest + step)

    if SHIFT:  # a head without one takes no states
        for item in range(tl.program_id(0), num_reqs * WIDTH, tl.num_programs(0)):
            source = tl.minimum(tl.load(spans + item // WIDTH * 4) + item % WIDTH, last_packed)
            for first in range(0, STATES_WIDTH, TILE):
                columns = first + tl.arange(0, TILE)
                state = tl.load(packed_states + source * STATES_WIDTH + columns, columns < STATES_WIDTH)
                tl.store(states + item * STATES_WIDTH + columns, state, columns < STATES_WIDTH)
