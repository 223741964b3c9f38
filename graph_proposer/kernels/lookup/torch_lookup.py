"""Lookup in plain torch, which never waits for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.kernels.lookup.arguments import (
    BINS,
    CLASSES,
    HEAD_STEPS,
    LENGTHS,
    NO_CLASS,
    NO_SCOPE,
    PRIOR_WEIGHT,
    Answer,
    Rates,
    Rows,
    Search,
)
from graph_proposer.kernels.lookup.matches import best_matches

_BEFORE_THE_TEXT = -2  # it equals no token, and no padding either


class _Found(NamedTuple):
    """What followed each request's best match. All are [num_reqs, steps]."""

    tokens: Tensor  # -1 where there is none
    matched: Tensor  # the match's length, with the drafts before this one
    is_from_ring: Tensor


def look_up(search: Search, rows: Rows) -> None:
    head_steps, steps = rows.head_drafts.shape[1], rows.drafts.shape[1]
    columns = torch.arange(steps, device=rows.slots.device)
    lengths = search.lengths[rows.slots].clamp(max=search.tokens.shape[1])[:, None]
    samples = (rows.temperature[rows.slots] != 0)[:, None]

    found = _find(search, rows, lengths, offsets=columns, with_head=0)
    replaces = (found.matched[:, :1] >= search.shortest) & (rows.num_sampled[:, None] > 0)
    if search.greedy_only:
        replaces &= ~samples
    if head_steps < steps:
        appended = _find(search, rows, lengths, offsets=(columns - head_steps).clamp(min=0), with_head=head_steps)
        found = _Found(*(torch.where(replaces, *pair) for pair in zip(found, appended, strict=True)))

    is_heads = ~replaces & (columns < head_steps)
    is_valid = (found.tokens >= 0) & (found.tokens < search.vocab_size)
    last_tokens = search.tokens[rows.slots[:, None], (lengths - 1).clamp(min=0)]
    tokens = torch.where(is_valid, found.tokens, last_tokens)
    rows.drafts.copy_(torch.where(is_heads, rows.head_drafts[:, columns.clamp(max=head_steps - 1)], tokens))
    rows.replaced_at.copy_((lengths * replaces)[:, 0])
    if search.num_to_verify is not None:
        search.num_to_verify[rows.slots] = _worth_verifying(search, rows, found.matched[:, 0], replaces[:, 0])
    if search.logits is not None:
        logit_rows = rows.slots if search.logit_rows is None else search.logit_rows[rows.slots]
        _make_certain(search.logits, torch.where(samples & ~is_heads, logit_rows[:, None], -1), tokens)
    if search.rates is not None:
        _count(search.rates, rows)
        _give_confidences(search.rates, rows.slots, found, is_heads=is_heads, is_valid=is_valid, samples=samples)


def remember(search: Search, answers: Sequence[Answer]) -> None:
    assert search.ring is not None
    for slot, scope, start, prompt_length, stop, place, size in answers:
        tokens, scopes = search.ring.tokens[place : place + size], search.ring.scopes[place : place + size]
        positions = torch.arange(start, start + size, device=tokens.device)
        is_kept = positions < search.lengths[slot].clamp(max=stop)
        tokens[: stop - start] = search.tokens[slot, start:stop]
        tokens.masked_fill_(~is_kept, -1)
        scopes.copy_(torch.where(is_kept & (positions >= prompt_length), scope, NO_SCOPE))


def _find(search: Search, rows: Rows, lengths: Tensor, *, offsets: Tensor, with_head: int) -> _Found:
    """Searches for the end of each text, with that many of the head's drafts after it. `offsets` is [steps]."""
    slots, ring = rows.slots, search.ring
    width = min(rows.longest, search.tokens.shape[1])
    extents = lengths + with_head

    def tokens_at(positions: Tensor) -> Tensor:
        tokens = search.tokens[slots[:, None], positions.clamp(0, width - 1)]
        if with_head:
            drafted = rows.head_drafts.gather(1, (positions - lengths).clamp(0, with_head - 1))
            tokens = torch.where(positions < lengths, tokens, drafted.int())
        return torch.where(positions < 0, _BEFORE_THE_TEXT, tokens)

    patterns = tokens_at(extents + torch.arange(-search.depth, 0, device=slots.device))
    zeros = torch.zeros_like(slots)
    barred = None if search.barred is None else search.barred[:, :width]
    matched, ends = best_matches(search.tokens[:, :width], barred, slots, lengths[:, 0], zeros, patterns, 0).split(1, 1)
    tokens = tokens_at(ends + offsets % (extents - ends).clamp(min=1))
    is_from_ring = torch.zeros_like(matched, dtype=torch.bool)
    if ring is not None and ring.filled:
        scopes = ring.scope_of_slot[slots]
        in_use = [each[None, : ring.filled] for each in (ring.tokens, ring.scopes)]
        sizes = (scopes != NO_SCOPE) * ring.filled
        matched_in_ring, ends = best_matches(*in_use, zeros, sizes, scopes, patterns, ring.cursor).split(1, 1)
        is_from_ring = matched_in_ring > matched
        tokens = torch.where(is_from_ring, ring.tokens[ends + offsets], tokens)
        matched = torch.maximum(matched, matched_in_ring)
    return _Found(torch.where(matched > 0, tokens, -1), matched + offsets, is_from_ring.expand_as(tokens))


def _worth_verifying(search: Search, rows: Rows, matched: Tensor, replaces: Tensor) -> Tensor:
    """Returns [num_reqs] int32. `matched` is the length of the match that replaced each row, or was appended to it."""
    head_steps, steps = rows.head_drafts.shape[1], rows.drafts.shape[1]
    vouched_for = torch.where(matched >= search.depth, steps, matched)
    vouched_for = torch.where(matched >= search.shortest, vouched_for, 0)
    with_the_heads = torch.where(replaces, vouched_for, head_steps + vouched_for)
    return with_the_heads.clamp(head_steps, steps).int()


def _make_certain(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Gives `tokens` [num_reqs, steps] all the probability in those `rows` of `logits`. A row of -1 changes nothing.

    Leaving such a draft out would wait for the device, so it repeats another draft's writes. If all rows are -1, the
    drafts write to the first logits, which are then restored.
    """
    by_draft = logits.flatten(0, 1)
    places = (rows * logits.shape[1] + torch.arange(rows.shape[1], device=rows.device)).flatten()
    is_chosen = places >= 0
    first = by_draft[0].clone()
    drafts = torch.where(is_chosen, torch.arange(len(places), device=rows.device), places.argmax())
    places = places[drafts].clamp(min=0).long()
    by_draft.index_fill_(0, places, -torch.inf)
    by_draft[places, tokens.flatten()[drafts].clamp(0, logits.shape[2] - 1)] = logits.new_zeros(())
    by_draft[0] = torch.where(is_chosen.any(), by_draft[0], first)


def _count(rates: Rates, rows: Rows) -> None:
    """The target has judged the drafts that it accepted, and the first that it rejected."""
    if rows.halves_counts:
        rates.counts.floor_divide_(2)
        return
    classes = rates.classes[rows.slots]
    columns = torch.arange(classes.shape[1], device=classes.device)
    num_accepted = rows.num_sampled[:, None] - 1
    num_judged = num_accepted + ((rows.num_rejected[:, None] > 0) & (num_accepted >= 0))
    verdicts = torch.stack([columns < num_judged, columns < num_accepted], -1) & (classes != NO_CLASS)[..., None]
    rates.counts.index_add_(0, classes.clamp(min=0).flatten(), verdicts.flatten(0, 1).int())


def _give_confidences(
    rates: Rates, slots: Tensor, found: _Found, *, is_heads: Tensor, is_valid: Tensor, samples: Tensor
) -> None:
    num_reqs, steps = is_heads.shape
    heads_own = rates.confidences[:num_reqs, :steps]
    columns = torch.arange(steps, device=slots.device)
    of_head = 2 * LENGTHS + BINS * columns.clamp(max=HEAD_STEPS - 1) + (heads_own * BINS).int().clamp(0, BINS - 1)
    matched = found.matched.clamp(max=LENGTHS - 1)
    classes = torch.where(is_heads, of_head, LENGTHS * found.is_from_ring + matched) + CLASSES * samples
    guess = torch.where(is_heads, heads_own, matched / (matched + 2))
    judged, accepted = rates.counts[classes].unbind(-1)
    is_counted = torch.where(is_heads, rates.corrects_head, is_valid)
    uncounted = torch.where(is_heads, heads_own, 0)
    heads_own.copy_(torch.where(is_counted, (accepted + PRIOR_WEIGHT * guess) / (judged + PRIOR_WEIGHT), uncounted))
    rates.classes[slots, :steps] = torch.where(is_counted, classes, NO_CLASS).int()
