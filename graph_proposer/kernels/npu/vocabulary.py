"""A rank's work on either side of the sums that join a vocabulary split by tensor parallelism."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_tokens", "start", "size"])
def embed_shard(tokens, table, out, num_tokens, start, size, HIDDEN: tl.constexpr, TILE: tl.constexpr):
    for item in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        local = tl.load(tokens + item).to(tl.int32) - start
        is_mine = (local >= 0) & (local < size)
        row, width = tl.where(is_mine, local, 0).to(tl.int64), tl.where(is_mine, HIDDEN, 0)
        for first in range(0, HIDDEN, TILE):
            columns = first + tl.arange(0, TILE)
            embedded = tl.load(table + row * HIDDEN + columns, columns < width, 0.0)
            tl.store(out + item * HIDDEN + columns, embedded, columns < HIDDEN)


@triton.jit(do_not_specialize=["num_rows", "start", "rank"])
def offer(scores, indices, offers, num_rows, start, rank, RANKS: tl.constexpr):
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        score = tl.load(scores + row + tl.arange(0, 1)).to(tl.float32)  # as a vector: scalars have no bfloat16
        token = (tl.load(indices + row).to(tl.int32) + start).to(tl.float32)
        for each in range(RANKS):
            place = offers + (row * RANKS + each) * 2
            tl.store(place + tl.arange(0, 1), tl.where(each == rank, score, 0.0))
            tl.store(place + 1, tl.where(each == rank, token, 0.0))


@triton.jit(do_not_specialize=["num_rows", "last_token"])
def best_offer(offers, tokens, num_rows, last_token, RANKS: tl.constexpr):
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        best, token = tl.load(offers + row * RANKS * 2), tl.load(offers + row * RANKS * 2 + 1)
        for each in range(1, RANKS):
            place = offers + (row * RANKS + each) * 2
            score = tl.load(place)
            token = tl.where(score > best, tl.load(place + 1), token)
            best = tl.where(score > best, score, best)
        tl.store(tokens + row, tl.minimum(tl.maximum(token.to(tl.int32), 0), last_token).to(tl.int64))
