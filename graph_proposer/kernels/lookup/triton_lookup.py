"""Lookup in two launches a round, and one more when requests finish, for GPUs and Ascend.

To suit Ascend's compiler, vectors are 32 bits wide and contiguous, and no mask depends on a vector that was loaded.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from graph_proposer.kernels.lookup import arguments
from graph_proposer.kernels.lookup.arguments import Answer, Rows, Search

PROGRAMS = 128  # a small batch reaches about as many by splitting each search
BLOCK = 2048

# A kernel may read only those globals that are wrapped so.
MAX_SPLITS = tl.constexpr(32)
ANSWER_FIELDS = tl.constexpr(len(Answer._fields))
NO_SCOPE = tl.constexpr(arguments.NO_SCOPE)
NO_CLASS = tl.constexpr(arguments.NO_CLASS)
LENGTHS = tl.constexpr(arguments.LENGTHS)
HEAD_STEPS = tl.constexpr(arguments.HEAD_STEPS)
BINS = tl.constexpr(arguments.BINS)
CLASSES = tl.constexpr(arguments.CLASSES)
PRIOR_WEIGHT = tl.constexpr(arguments.PRIOR_WEIGHT)


@triton.jit
def _token_at(text, length, head, head_stride, position):  # type: ignore[no-untyped-def]
    """Returns a token of the text with the head's drafts after it. Before the text it is one that matches nothing."""
    written = tl.load(text + tl.maximum(tl.minimum(position, length - 1), 0))
    drafted = tl.load(head + tl.maximum(position - length, 0) * head_stride).to(tl.int32)
    return tl.where(position < 0, -2, tl.where(position < length, written, drafted))


@triton.jit
def _match_lengths(searched, size, ends, alive, text, length, head, head_stride, extent, depth):  # type: ignore[no-untyped-def]
    """Returns how many of the tokens before `extent` are also those before each of `ends`, where `alive` is 1."""
    matched = alive * 0
    for back in range(1, depth + 1):
        earlier = tl.load(searched - back + ends, (ends >= back) & (ends < size), -1)
        alive = tl.where(earlier == _token_at(text, length, head, head_stride, extent - back), alive, 0)
        matched += alive
    return matched


@triton.jit
def _count(counts, classes, num_sampled, num_rejected):  # type: ignore[no-untyped-def]
    """The target has judged the drafts that it accepted, and the first that it rejected."""
    for step in range(tl.minimum(num_sampled, num_sampled - 1 + num_rejected)):
        of_class = tl.load(classes + step)
        if of_class != NO_CLASS:
            tl.atomic_add(counts + 2 * of_class, 1)
            tl.atomic_add(counts + 2 * of_class + 1, (step < num_sampled - 1).to(tl.int32))


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=[
        "splits", "depth", "head_steps", "head_row_stride", "head_stride", "filled", "cursor", "k", "halves_counts",
    ]
)  # fmt: skip
def scan(  # type: ignore[no-untyped-def]
    tokens, lengths, barred, slots, best, width, splits, depth,
    head_drafts, head_steps, head_row_stride, head_stride,
    ring, ring_scopes, scope_of_slot, filled, cursor,
    counts, classes, num_sampled, num_rejected, k, halves_counts,
    HAS_BARRED: tl.constexpr, HAS_RING: tl.constexpr, HAS_RATES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Stores the best matches among this program's blocks, as numbers that sort by length and then by age.

    Search 0 is for the text alone, and search 1 for the text with the head's drafts.
    """
    row, split, search = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot = tl.load(slots + row).to(tl.int64)
    text, length = tokens + slot * width, tl.minimum(tl.load(lengths + slot), width)
    head, extent = head_drafts + row * head_row_stride, length + search * head_steps
    result = best + (2 * row + search) * 2 * MAX_SPLITS + split

    scores = tl.zeros([BLOCK], tl.int32)
    for start in range(split * BLOCK, length, splits * BLOCK):
        ends = start + tl.arange(0, BLOCK)
        alive = tl.full([BLOCK], 1, tl.int32)
        if HAS_BARRED:
            alive = 1 - tl.load(barred + slot * width + ends, ends < length, 1).to(tl.int32)
        matched = _match_lengths(text, length, ends, alive, text, length, head, head_stride, extent, depth)
        scores = tl.maximum(scores, matched * width + tl.minimum(ends, length - 1))
    tl.store(result, tl.max(scores, 0))

    if HAS_RING:
        scope = tl.load(scope_of_slot + slot)
        scores = tl.zeros([BLOCK], tl.int32)
        for start in range(split * BLOCK, tl.where(scope == NO_SCOPE, 0, filled), splits * BLOCK):
            ends = start + tl.arange(0, BLOCK)
            alive = tl.where(tl.load(ring_scopes + ends, ends < filled, NO_SCOPE) == scope, 1, 0)
            if tl.max(alive, 0) > 0:
                matched = _match_lengths(ring, filled, ends, alive, text, length, head, head_stride, extent, depth)
                is_newer = tl.minimum(tl.maximum(cursor - ends, 0), 1)
                scores = tl.maximum(scores, (2 * matched + is_newer) * filled + tl.minimum(ends, filled - 1))
        tl.store(result + MAX_SPLITS, tl.max(scores, 0))

    if HAS_RATES:
        if (split + search == 0) & (halves_counts == 0):
            _count(counts, classes + slot * k, tl.load(num_sampled + row), tl.load(num_rejected + row))
        if (row + split + search == 0) & (halves_counts != 0):
            places = tl.arange(0, BLOCK)
            tl.store(counts + places, tl.load(counts + places, places < 4 * CLASSES, 0) >> 1, places < 4 * CLASSES)


@triton.jit  # type: ignore[untyped-decorator]
def _best_match(scores, splits, width, filled, HAS_RING: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the length and the end of one search's best match, and 1 if that lies in the ring."""
    columns = tl.arange(0, MAX_SPLITS)
    score = tl.max(tl.load(scores + columns, columns < splits, 0), 0)
    matched, end, is_from_ring = score // width, score % width, score * 0
    if HAS_RING:
        size = tl.maximum(filled, 1)
        in_ring = tl.max(tl.load(scores + MAX_SPLITS + columns, columns < splits, 0), 0)
        is_from_ring = (in_ring // (2 * size) > matched).to(tl.int32)
        end = tl.where(is_from_ring != 0, in_ring % size, end)
        matched = tl.maximum(matched, in_ring // (2 * size))
    return matched, end, is_from_ring


@triton.jit  # type: ignore[untyped-decorator]
def _make_certain(stored, token, vocab_size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    for start in range(0, vocab_size, BLOCK):
        offsets = tl.arange(0, BLOCK)
        # Ascend selects by integers one element at a time. As floats, offsets in a block are exact.
        is_token = offsets.to(tl.float32) == (token - start).to(tl.float32)
        ids = start + offsets
        tl.store(stored + ids, tl.where(is_token, 0.0, float("-inf")), ids < vocab_size)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=[
        "splits", "shortest", "head_steps", "head_row_stride", "head_stride", "row_stride", "filled", "k",
        "logits_row_stride", "logits_step_stride",
    ]
)  # fmt: skip
def choose(  # type: ignore[no-untyped-def]
    tokens, lengths, slots, num_sampled, temperature, best, width, splits, shortest, vocab_size,
    head_drafts, head_steps, head_row_stride, head_stride, drafts, row_stride, replaced_at,
    ring, filled, counts, classes, confidences, k, logits, logit_rows, logits_row_stride, logits_step_stride,
    GREEDY_ONLY: tl.constexpr, HAS_RING: tl.constexpr, HAS_RATES: tl.constexpr, CORRECTS_HEAD: tl.constexpr,
    HAS_LOGITS: tl.constexpr, MAPS_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each program writes one draft."""
    row, step = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    text, length = tokens + slot * width, tl.minimum(tl.load(lengths + slot), width)
    head, scores = head_drafts + row * head_row_stride, best + row * 4 * MAX_SPLITS
    samples = tl.load(temperature + slot) != 0

    matched, end, is_from_ring = _best_match(scores, splits, width, filled, HAS_RING)
    replaces = (matched >= shortest) & (tl.load(num_sampled + row) > 0)
    if GREEDY_ONLY:
        replaces = replaces & (tl.load(temperature + slot) == 0)
    if step == 0:
        tl.store(replaced_at + row, tl.where(replaces, length, 0))
    kept = tl.where(replaces, 0, head_steps)  # of the head's drafts
    first_class = tl.where(samples, CLASSES, 0)

    if step < kept:
        tl.store(drafts + row * row_stride + step, tl.load(head + step * head_stride))
        if CORRECTS_HEAD:
            own = tl.load(confidences + row * k + step)
            of_bin = tl.minimum(tl.maximum((own * BINS).to(tl.int32), 0), BINS - 1)
            of_head = first_class + 2 * LENGTHS + BINS * tl.minimum(step, HEAD_STEPS - 1) + of_bin
            tl.store(confidences + row * k + step, _rate(counts, of_head, own))
            tl.store(classes + slot * k + step, of_head)
        elif HAS_RATES:
            tl.store(classes + slot * k + step, NO_CLASS)
    else:
        if kept > 0:
            matched, end, is_from_ring = _best_match(scores + 2 * MAX_SPLITS, splits, width, filled, HAS_RING)
        offset = step - kept
        own_end = end * (1 - is_from_ring)
        token = _token_at(text, length, head, head_stride, own_end + offset % tl.maximum(length + kept - own_end, 1))
        if HAS_RING:
            token = tl.where(is_from_ring != 0, tl.load(ring + (end + offset) * is_from_ring), token)
        is_valid = (matched > 0) & (token >= 0) & (token < vocab_size)
        token = tl.where(is_valid, token, tl.load(text + tl.maximum(length - 1, 0)))
        tl.store(drafts + row * row_stride + step, token)
        if HAS_RATES:
            so_far = tl.minimum(matched + offset, LENGTHS - 1)
            of_match = first_class + LENGTHS * is_from_ring + so_far
            guess = so_far.to(tl.float32) / (so_far + 2).to(tl.float32)
            tl.store(confidences + row * k + step, tl.where(is_valid, _rate(counts, of_match, guess), 0.0))
            tl.store(classes + slot * k + step, tl.where(is_valid, of_match, NO_CLASS))
        if HAS_LOGITS:
            logit_row = tl.load(logit_rows + slot).to(tl.int64) if MAPS_ROWS else slot
            if samples & (logit_row >= 0):
                stored = logits + logit_row * logits_row_stride + step * logits_step_stride
                _make_certain(stored, token, vocab_size, BLOCK)


@triton.jit
def _rate(counts, of_class, guess):  # type: ignore[no-untyped-def]
    judged, accepted = tl.load(counts + 2 * of_class), tl.load(counts + 2 * of_class + 1)
    return (accepted.to(tl.float32) + PRIOR_WEIGHT * guess) / (judged.to(tl.float32) + PRIOR_WEIGHT)


@triton.jit  # type: ignore[untyped-decorator]
def keep(tokens, lengths, width, answers, ring, ring_scopes, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each program copies one answer. It reads the fields of `Answer` in their order."""
    answer = answers + tl.program_id(0) * ANSWER_FIELDS
    slot, scope, start = tl.load(answer).to(tl.int64), tl.load(answer + 1), tl.load(answer + 2)
    num_prompt = tl.load(answer + 3) - start
    num_kept = tl.minimum(tl.load(answer + 4), tl.load(lengths + slot)) - start
    place, size = tl.load(answer + 5), tl.load(answer + 6)
    for first in range(0, size, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        kept = tl.load(tokens + slot * width + start + offsets, offsets < num_kept, -1)
        is_answer = tl.maximum(tl.minimum(tl.minimum(offsets + 1 - num_prompt, num_kept - offsets), 1), 0)
        tl.store(ring + place + offsets, kept, offsets < size)
        tl.store(ring_scopes + place + offsets, is_answer * scope, offsets < size)


def look_up(search: Search, rows: Rows) -> None:
    (num_reqs, steps), head = rows.drafts.shape, rows.head_drafts
    width = search.tokens.shape[1]
    best = search.tokens.new_empty(num_reqs, 2, 2, MAX_SPLITS.value)  # by search, and by the own text and the ring
    # `best` stands in for a tensor that is absent, which the kernels then do not read.
    barred, logits, logit_rows = (best if x is None else x for x in (search.barred, search.logits, search.logit_rows))
    ring, ring_scopes, scope_of_slot, filled, cursor = search.ring or (best, best, best, 0, 0)
    counts, classes, confidences, corrects_head = search.rates or (best, best, best, False)
    k = classes.shape[1]
    num_searches = 2 if head.shape[1] < steps else 1
    num_blocks = triton.cdiv(max(rows.longest, filled), BLOCK)
    splits = max(1, min(MAX_SPLITS.value, PROGRAMS // (num_reqs * num_searches), num_blocks))
    features = {"HAS_RING": search.ring is not None, "HAS_RATES": search.rates is not None, "BLOCK": BLOCK}
    # The arguments are laid out as in the kernels' signatures.
    scan[num_reqs, splits, num_searches](
        search.tokens, search.lengths, barred, rows.slots, best, width, splits, search.depth,
        head, head.shape[1], *head.stride(),
        ring, ring_scopes, scope_of_slot, filled, cursor,
        counts, classes, rows.num_sampled, rows.num_rejected, k, int(rows.halves_counts),
        HAS_BARRED=search.barred is not None, **features,
    )  # fmt: skip
    choose[num_reqs, steps](
        search.tokens, search.lengths, rows.slots, rows.num_sampled, rows.temperature, best, width, splits,
        search.shortest, search.vocab_size,
        head, head.shape[1], *head.stride(), rows.drafts, rows.drafts.stride(0), rows.replaced_at,
        ring, filled, counts, classes, confidences, k, logits, logit_rows, *logits.stride()[:2],
        GREEDY_ONLY=search.greedy_only, CORRECTS_HEAD=corrects_head,
        HAS_LOGITS=search.logits is not None, MAPS_ROWS=search.logit_rows is not None, **features,
    )  # fmt: skip


def remember(search: Search, answers: Sequence[Answer]) -> None:
    assert search.ring is not None
    tokens = search.tokens
    on_host = tokens.new_tensor(answers, device="cpu")
    table = on_host if tokens.is_cpu else on_host.pin_memory().to(tokens.device, non_blocking=True)
    ring = search.ring
    keep[(len(answers),)](tokens, search.lengths, tokens.shape[1], table, ring.tokens, ring.scopes, BLOCK=BLOCK)
