"""Lookup's two implementations against the plain rule. Without a GPU, Triton's interpreter runs the kernels."""

import random

import pytest
import torch
from hypothesis import given, strategies as st

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.kernels.lookup import torch_lookup, triton_lookup
from graph_proposer.kernels.lookup.torch_lookup import Rows, Search
from graph_proposer.selfcheck.lookup import check_lookup
from tests.support.lookup import looked_up

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLOTS, K, VOCAB, HEADS_DRAFT = 5, 4, 40, 39
both = pytest.mark.parametrize("look_up", [torch_lookup.look_up, triton_lookup.look_up], ids=["torch", "triton"])


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def search_in(tokens, lengths, shortest=2, **fields):
    return Search(integers(tokens), integers(lengths), None, shortest, VOCAB, False, None, None)._replace(**fields)


def run(look_up, search, slots, num_sampled=None, temperature=(1,) * SLOTS, steps=K):
    """Each row's drafts, or None if they stayed."""
    drafts, replaced = integers([[HEADS_DRAFT] * K] * len(slots), torch.int64), integers([7] * len(slots))
    inputs = integers(slots, torch.int64), integers(num_sampled or [1] * len(slots)), integers(temperature, torch.float)
    look_up(search, Rows(*inputs, int(search.lengths.max()), drafts[:, :steps], replaced))
    assert (drafts[:, steps:] == HEADS_DRAFT).all() and (drafts[replaced == 0] == HEADS_DRAFT).all()
    assert torch.equal(replaced[replaced > 0], search.lengths[inputs[0]][replaced > 0])
    return [row[:steps] if length else None for row, length in zip(drafts.tolist(), replaced.tolist(), strict=True)]


@both
@given(seed=st.integers(), letters=st.integers(1, 5), shortest=st.sampled_from([1, 2, 3, 9]), steps=st.integers(1, K))
def test_drafts_follow_the_rule(look_up, seed, letters, shortest, steps):
    """Past its length, a slot holds what another request left."""
    rng, width = random.Random(seed), 40
    tokens = [rng.choices(range(letters), k=width) for _ in range(SLOTS)]
    lengths, slots = [1, width, *rng.choices(range(2, width), k=SLOTS - 2)], rng.sample(range(SLOTS), 3)
    placeholders = [rng.sample(range(length), length // 12) for length in lengths]
    barred = [[any(end <= at < end + steps for at in each) for end in range(width)] for each in placeholders]
    search = search_in(tokens, lengths, shortest, barred=integers(barred, torch.int8))
    expected = [looked_up(tokens[slot][: lengths[slot]], steps, shortest, placeholders[slot]) for slot in slots]
    assert run(look_up, search, slots, steps=steps) == expected


@both
def test_matches_across_blocks_and_splits(look_up, monkeypatch):
    monkeypatch.setattr(triton_lookup, "PROGRAMS", 10)  # two a text, so that one of them has two blocks
    monkeypatch.setattr(torch_lookup, "_ELEMENTS", 10_000)
    edge, width = triton_lookup.BLOCK, 2 * triton_lookup.BLOCK + 50
    tokens = [[0] * (width - 3) + [1, 2, 3] for _ in range(SLOTS)]
    for text, end in zip(tokens, (3, edge - 1, edge, edge + 1, 2 * edge + 1), strict=True):
        text[end - 3 : end + K] = [1, 2, 3, 4, 5, 6, 7]
        text[-20:-17] = [2, 3, 9]  # later, but shorter
    assert run(look_up, search_in(tokens, [width] * SLOTS), range(SLOTS)) == [[4, 5, 6, 7]] * SLOTS


TEXT, FOLLOWS = [1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]


@both
def test_rows_that_keep_the_heads_draft(look_up):
    """An unfinished prefill, a token that the verifier has no logit for, and a request that samples."""
    search = search_in([TEXT, TEXT, [1, 2, 3, VOCAB, 5, 6, 1, 2], TEXT], [8] * 4, greedy_only=True)
    assert run(look_up, search, range(4), [1, 0, 1, 1], [0, 0, 0, 0.5]) == [FOLLOWS, None, None, None]


@both
@pytest.mark.parametrize(
    ("rows", "written"), [(None, 1), ([0, 3, 1, 2, 4], 3), ([3, 0, 1, 2, 4], 0), ([0, -1, 1, 2, 3], None)]
)
def test_a_replaced_draft_gets_all_the_probability(look_up, rows, written):
    """Slot 0 is greedy, slot 2 has no match, and the last two are not in the batch."""
    logits = torch.randn(SLOTS, K, VOCAB, device=DEVICE).half()
    expected, texts = logits.clone(), [TEXT, TEXT, list(range(8)), TEXT, TEXT]
    search = search_in(texts, [8] * SLOTS, logits=logits, logit_rows=rows and integers(rows))
    assert run(look_up, search, [2, 1, 0], temperature=[0, 1, 1, 1, 1], steps=3) == [None, FOLLOWS[:3], FOLLOWS[:3]]
    if written is not None:
        expected[written, :3] = torch.eye(VOCAB, device=DEVICE)[FOLLOWS[:3]].log()
    assert torch.equal(logits, expected)


def like():
    barred, logits = integers([], torch.int8), torch.empty(0)
    return search_in([[0] * 100], [0], barred=barred, logits=logits, logit_rows=integers([]))


def test_plain_torch_never_waits_for_the_device():
    def watched(*args):
        with forbid_host_sync():
            torch_lookup.look_up(*args)

    check_lookup(watched, like())


FAULTS = {
    "drafts": lambda search, rows: (search._replace(lengths=search.lengths - 1), rows),
    "counts": lambda search, rows: (search, rows._replace(replaced_at=rows.replaced_at.clone())),
    "stored logits": lambda search, rows: (search._replace(logit_rows=None), rows),
}


@pytest.mark.parametrize("what", FAULTS)
def test_the_start_up_check_finds_a_fault(what):
    check_lookup(triton_lookup.look_up, like())
    with pytest.raises(ValueError, match=f"their {what} differ"):
        check_lookup(lambda *args: triton_lookup.look_up(*FAULTS[what](*args)), like())
