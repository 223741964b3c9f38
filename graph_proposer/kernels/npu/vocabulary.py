"""From tokens to embeddings and from logits to tokens, for a vocabulary that tensor parallelism may have split."""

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


@triton.jit
def _larger(a, b):
    """By default a maximum passes over NaN, which takes more operations."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _store_token(place, draft_id, last_id, target_ids, MAPS: tl.constexpr):
    token = tl.minimum(tl.maximum(draft_id, 0), last_id).to(tl.int64)
    if MAPS:
        token = tl.load(target_ids + token)
    tl.store(place, token)


@triton.jit(do_not_specialize=["num_items", "parts", "width", "stride", "has_indices", "start", "last_id", "rank"])
def offer(
    scores, indices, target_ids, offers, tokens, num_items, parts, width, stride, has_indices, start, last_id, rank,
    RANKS: tl.constexpr, MAPS: tl.constexpr, TILE: tl.constexpr, TILE_OFFERS: tl.constexpr,
):  # fmt: skip
    """An item finds the best score in one part of one row. A score's id is `start`, its column, and the row's index.

    It fills its share of `offers` [rows, parts, RANKS, score | id], with zeros for the other ranks, so that a sum joins
    them. A row's only offer is its draft already, and goes to `tokens` instead.
    """
    columns, lanes = tl.arange(0, TILE), tl.arange(0, TILE_OFFERS)
    part_width = (width + parts - 1) // parts
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        row, first = item // parts, item % parts * part_width
        stop = tl.minimum(first + part_width, width)
        # A maximum with its index takes six times the operations, so only the best tile gets one.
        best, best_offset = tl.full([], -float("inf"), tl.float32), first
        for offset in range(first, stop, TILE):
            tile = tl.load(scores + row * stride + offset + columns, columns < stop - offset, -float("inf"))
            score = tl.reduce(tile.to(tl.float32), 0, _larger)
            best_offset = tl.where(score > best, offset, best_offset)
            best = tl.where(score > best, score, best)
        tile = tl.load(scores + row * stride + best_offset + columns, columns < stop - best_offset, -float("inf"))
        draft_id = start + best_offset + tl.argmax(tile.to(tl.float32), 0)
        if has_indices != 0:
            draft_id += tl.load(indices + row).to(tl.int32)

        if parts * RANKS == 1:
            _store_token(tokens + row, draft_id, last_id, target_ids, MAPS)
        else:
            lane = lanes.to(tl.float32)  # the cores compare integers one at a time
            pairs = tl.where(lane == 2 * rank + 1, draft_id.to(tl.float32), 0.0)
            pairs = tl.where(lane == 2 * rank, best, pairs)
            tl.store(offers + item * 2 * RANKS + lanes, pairs, lanes < 2 * RANKS)


@triton.jit(do_not_specialize=["num_rows", "num_offers", "last_id"])
def best_offer(offers, target_ids, tokens, num_rows, num_offers, last_id, MAPS: tl.constexpr):
    """Of equal scores the lowest id wins, as in an argmax."""
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        first = offers + row * num_offers * 2
        best, best_id = tl.load(first), tl.load(first + 1)
        for each in range(1, num_offers):
            score, draft_id = tl.load(first + 2 * each), tl.load(first + 2 * each + 1)
            is_better = (score > best) | ((score == best) & (draft_id < best_id))
            best_id = tl.where(is_better, draft_id, best_id)
            best = tl.where(is_better, score, best)
        _store_token(tokens + row, best_id.to(tl.int32), last_id, target_ids, MAPS)
