"""Lookup's implementations against the plain rule. Without a GPU, Triton's interpreter runs the kernels."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.kernels.lookup import matches, torch_lookup, triton_lookup
from graph_proposer.kernels.lookup.arguments import CLASSES, NO_CLASS, Rates, Ring, Rows, Search
from graph_proposer.selfcheck.lookup import check_lookup
from graph_proposer.serving.lookup import history
from graph_proposer.serving.stock import NewRequest
from tests.support.lookup import PlainHistory, drafted, looked_up, num_verified

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLOTS, K, VOCAB, HEADS_DRAFT = 5, 4, 40, 39


@pytest.fixture(params=["torch on a CPU", "torch on a device", "triton"])
def kernels(request, monkeypatch):
    if request.param == "torch on a device":
        monkeypatch.setattr(torch_lookup, "best_matches", matches.compare_all)
    return triton_lookup if request.param == "triton" else torch_lookup


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def search_in(tokens, lengths, shortest=2, **fields):
    return Search(integers(tokens), integers(lengths), shortest, VOCAB, **fields)


def rows_of(slots, heads, *, steps=K, num_sampled=None, num_rejected=None, temperature=(1,) * SLOTS):
    return Rows(
        slots=integers(slots, torch.int64),
        num_sampled=integers(num_sampled or [1] * len(slots)),
        num_rejected=integers(num_rejected or [0] * len(slots)),
        temperature=integers(temperature, torch.float),
        longest=10_000,
        head_drafts=integers(heads, torch.int64),
        drafts=integers([[-7] * K] * len(slots), torch.int64)[:, :steps],
        replaced_at=integers([7] * len(slots)),
    )


def run(kernels, search, slots, steps=K, **fields):
    """Each row's drafts, or None if the head's stayed."""
    rows = rows_of(slots, [[HEADS_DRAFT] * steps] * len(slots), steps=steps, **fields)
    kernels.look_up(search, rows)
    replaced = rows.replaced_at
    assert (rows.drafts[replaced == 0] == HEADS_DRAFT).all() and (rows.drafts._base[:, steps:] == -7).all()
    assert torch.equal(replaced[replaced > 0], search.lengths[rows.slots][replaced > 0])
    return [row if length else None for row, length in zip(rows.drafts.tolist(), replaced.tolist(), strict=True)]


def assert_follows_the_rule(kernels, rng, search, letters, steps=K, placeholders=((),) * SLOTS, answers=((),) * SLOTS):
    slots, head_steps = rng.sample(range(SLOTS), 2), rng.randint(1, steps)
    heads = [rng.choices(range(letters), k=head_steps) for _ in slots]
    kernels.look_up(search, rows := rows_of(slots, heads, steps=steps))
    for slot, head, drafts, length in zip(slots, heads, rows.drafts.tolist(), rows.replaced_at.tolist(), strict=True):
        text = search.tokens[slot, : search.lengths[slot]].tolist()
        rest = steps, search.shortest, placeholders[slot], answers[slot]
        assert drafts == drafted(text, head, *rest)
        assert length == (len(text) if looked_up(text, *rest) else 0)


@given(seed=st.integers(), letters=st.integers(1, 9), shortest=st.sampled_from([1, 2, 3, 9]), steps=st.integers(1, K))
def test_drafts_follow_the_rule(kernels, seed, letters, shortest, steps):
    """Past its length, a slot holds what another request left."""
    rng, width = random.Random(seed), 40
    tokens = [rng.choices(range(letters), k=width) for _ in range(SLOTS)]
    lengths = [1, width, *rng.choices(range(2, width), k=SLOTS - 2)]
    placeholders = [rng.sample(range(length), length // 12) for length in lengths]
    barred = [[any(end <= at < end + steps for at in each) for end in range(width)] for each in placeholders]
    search = search_in(tokens, lengths, shortest, barred=integers(barred, torch.int8))
    assert_follows_the_rule(kernels, rng, search, letters, steps, placeholders)


@given(seed=st.integers(), letters=st.integers(1, 5), shortest=st.sampled_from([1, 2, 3, 9]), steps=st.integers(1, 4))
def test_a_match_vouches_for_as_many_drafts_as_it_is_long(seed, letters, shortest, steps):
    rng, k, slots = random.Random(seed), 12, [3, 0, 4, 1]
    texts = [rng.choices(range(letters), k=40) for _ in range(SLOTS)]
    heads = [rng.choices(range(letters), k=steps) for _ in slots]
    search = search_in(texts, [40] * SLOTS, shortest, num_to_verify=integers([-7] * SLOTS))
    torch_lookup.look_up(search, rows_of(slots, heads)._replace(drafts=integers([[0] * k] * len(slots), torch.int64)))
    expected = {slot: num_verified(texts[slot], head, k, shortest) for slot, head in zip(slots, heads, strict=True)}
    assert search.num_to_verify.tolist() == [expected.get(slot, -7) for slot in range(SLOTS)]


@settings(max_examples=3)
@given(seed=st.integers(), letters=st.integers(2, 4))
def test_drafts_follow_the_rule_as_the_ring_fills(kernels, monkeypatch, seed, letters):
    """Some answers are too long to keep whole. The ring is several blocks, which two programs share."""
    monkeypatch.setattr(history, "RING_TOKENS", 150)
    monkeypatch.setattr(triton_lookup, "BLOCK", 64)
    monkeypatch.setattr(triton_lookup, "PROGRAMS", 8)
    rng, width = random.Random(seed), 40
    search = search_in([[0] * width] * SLOTS, [1] * SLOTS, shortest=3)
    stock = SimpleNamespace(texts=search, device=DEVICE, copy_to_device=lambda x, out: out.copy_(torch.from_numpy(x)))
    ours, plain = history.History(stock, K, is_shared=False), PlainHistory(150, K)
    scopes = [None] * SLOTS

    def admit(slot, prompt_length, length):
        search.tokens[slot] = integers(rng.choices(range(letters), k=width))
        search.lengths[slot] = length
        scopes[slot] = rng.choice(["a", "a", "b", None])
        ours.add_request(
            NewRequest(str(slot), slot, False, prompt_length, length, scopes[slot], find_placeholders=None)
        )
        ours.note_step(np.array([slot]), np.array([width]))

    while plain.laps < 3:
        for slot in (finished := rng.sample(range(SLOTS), 2)):
            prompt_length, length = rng.randint(1, 12), rng.randint(13, 32)
            admit(slot, prompt_length, length)
            if scopes[slot]:
                text = search.tokens[slot].tolist()
                plain.add(scopes[slot], text[:prompt_length], text[prompt_length:length])
            search.lengths[slot] += 3  # as after a step past the request's end
        if answers := ours.make_room({str(slot): slot for slot in sorted(finished)}):
            kernels.remember(search._replace(ring=ours.ring), answers)
        for slot in range(SLOTS):
            admit(slot, 1, rng.randint(1, 9))
        answers = [plain.of(scope) for scope in scopes]
        assert_follows_the_rule(kernels, rng, search._replace(ring=ours.ring), letters, answers=answers)


def test_a_request_that_was_preempted_is_forgotten_too():
    search = search_in([[0] * 40] * SLOTS, [1] * SLOTS)
    ours = history.History(
        SimpleNamespace(texts=search, device=DEVICE, copy_to_device=lambda x, out: None), K, is_shared=True
    )
    old, new = (NewRequest(name, slot, False, 5, 30, None, None) for slot, name in enumerate(("old", "new")))
    ours.add_request(old)
    ours.forget()
    for request in (new, old._replace(is_resumed=True), new._replace(is_resumed=True)):
        ours.add_request(request)
    ours.note_step(np.array([0, 1]), np.array([30, 30]))
    assert [answer.slot for answer in ours.make_room({"old": 0, "new": 1, "aborted": None})] == [1]


def test_matches_across_blocks_and_splits(kernels, monkeypatch):
    monkeypatch.setattr(triton_lookup, "PROGRAMS", 10)  # two a text, so that one of them has two blocks
    monkeypatch.setattr(matches, "_ELEMENTS", 10_000)
    edge, width = triton_lookup.BLOCK, 2 * triton_lookup.BLOCK + 50
    tokens = [[0] * (width - 3) + [1, 2, 3] for _ in range(SLOTS)]
    for text, end in zip(tokens, (3, edge - 1, edge, edge + 1, 2 * edge + 1), strict=True):
        text[end - 3 : end + K] = [1, 2, 3, 4, 5, 6, 7]
        text[-20:-17] = [2, 3, 9]  # later, but shorter
    assert run(kernels, search_in(tokens, [width] * SLOTS), range(SLOTS)) == [[4, 5, 6, 7]] * SLOTS


TEXT, FOLLOWS = [1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]


def test_what_is_not_looked_up(kernels):
    """An unfinished prefill, a token that the verifier has no logit for, and a request that samples."""
    search = search_in([TEXT, TEXT, [1, 2, 3, VOCAB, 5, 6, 1, 2], TEXT], [8] * 4, greedy_only=True)
    found = run(kernels, search, range(4), num_sampled=[1, 0, 1, 1], temperature=[0, 0, 0, 0.5])
    assert found == [FOLLOWS, None, [3, 2, 5, 6], None]


@pytest.mark.parametrize("places", [None, [0, 3, 1, 2, 4], [3, 0, 1, 2, 4], [0, -1, 1, 2, 3], [0, -1, -1, 2, 3]])
def test_each_draft_but_the_heads_gets_all_the_probability(kernels, places):
    """Slot 0 is greedy, slot 1 is replaced, slot 2 has two drafts appended, and the last two are not in the batch."""
    logits = torch.randn(SLOTS, K, VOCAB, device=DEVICE).half()
    expected, texts = logits.clone(), [TEXT, TEXT, list(range(8)), TEXT, TEXT]
    search = search_in(texts, [8] * SLOTS, logits=logits, logit_rows=places and integers(places))
    kernels.look_up(search, rows_of([2, 1, 0], [[4]] * 3, steps=3, temperature=[0, 1, 1, 1, 1]))
    for slot, first, tokens in ((1, 0, FOLLOWS[:3]), (2, 1, [5, 6])):
        if (row := places[slot] if places else slot) >= 0:
            expected[row, first:3] = torch.eye(VOCAB, device=DEVICE)[tokens].log()
    assert torch.equal(logits, expected)


def rates(corrects_head=True):
    counts, classes = integers([[0, 0]] * 2 * CLASSES), integers([[NO_CLASS] * K] * SLOTS)
    return Rates(counts, classes, torch.zeros(SLOTS, K, device=DEVICE), corrects_head)


@pytest.mark.parametrize("corrects_head", [True, False])
def test_confidences_follow_the_verdicts(kernels, corrects_head):
    """Slot 0 has a match of two tokens, and slot 1 only the head's draft. Slot 2 is as slot 0, but it samples."""
    search = search_in([TEXT, list(range(8)), TEXT], [8] * 3, rates=rates(corrects_head))

    def confidences(num_sampled, num_rejected, halves_counts=False):
        search.rates.confidences.fill_(0.5)
        rows = rows_of(range(3), [[30]] * 3, num_sampled=num_sampled, num_rejected=num_rejected, temperature=[0, 0, 1])
        kernels.look_up(search, rows._replace(halves_counts=halves_counts))
        return search.rates.confidences[:3].flatten().tolist()

    guesses = [2 / 4, 3 / 5, 4 / 6, 5 / 7]
    assert confidences([1, 1, 1], [0, 0, 0]) == pytest.approx([*guesses, 0.5, 0, 0, 0, *guesses])
    # Twice, slot 0 has one draft accepted and the next rejected. Slot 1 has one verified, and slot 2 none.
    confidences([2, 2, 1], [3, 0, 0])
    head = (2 + 4 * 0.5) / 6 if corrects_head else 0.5
    expected = [(2 + 4 * 2 / 4) / 6, (4 * 3 / 5) / 6, *guesses[2:], head, 0, 0, 0, *guesses]
    assert confidences([2, 2, 1], [3, 0, 0]) == pytest.approx(expected)
    assert confidences([5, 5, 5], [0, 0, 0], halves_counts=True)[0] == pytest.approx((1 + 4 * 2 / 4) / 5)


def like():
    fields = {"barred": integers([], torch.int8), "logits": torch.empty(0), "logit_rows": integers([])}
    return search_in([[0] * 100], [0], ring=Ring(*[integers([])] * 3, 0, 0), rates=rates(), **fields)


def test_plain_torch_never_waits_for_a_device(monkeypatch):
    def watched(function):
        def run(*args):
            with monkeypatch.context() as meanwhile, forbid_host_sync():
                meanwhile.setattr(torch_lookup, "best_matches", matches.compare_all)
                function(*args)

        return run

    check_lookup(
        SimpleNamespace(look_up=watched(torch_lookup.look_up), remember=watched(torch_lookup.remember)), like()
    )


def all_in_one_scope(search):
    return search._replace(ring=search.ring._replace(scope_of_slot=search.ring.scope_of_slot.clamp(max=7)))


FAULTS = [
    ("drafts", lambda search, rows: (search._replace(lengths=search.lengths - 1), rows)),
    ("drafts", lambda search, rows: (search._replace(ring=None), rows)),
    ("drafts", lambda search, rows: (all_in_one_scope(search), rows)),
    ("counts", lambda search, rows: (search, rows._replace(replaced_at=rows.replaced_at.clone()))),
    ("stored logits", lambda search, rows: (search._replace(logit_rows=None), rows)),
    ("rates", lambda search, rows: (search, rows._replace(halves_counts=False))),
]


@pytest.mark.parametrize(("what", "fault"), FAULTS)
def test_the_start_up_check_finds_a_fault(what, fault):
    faulty = SimpleNamespace(look_up=lambda *args: torch_lookup.look_up(*fault(*args)), remember=torch_lookup.remember)
    with pytest.raises(ValueError, match=f"their {what} differ"):
        check_lookup(faulty, like())


def test_the_triton_kernels_pass_the_start_up_check():
    check_lookup(triton_lookup, like())
