"""Our Triton kernels against plain torch: in Triton's interpreter and on numpy, or on the device if there is one."""

import pytest
import torch

from graph_proposer.round.attention.reader import Attended
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.operators import fused
from graph_proposer.round.operators.fused import FusedOperators
from graph_proposer.round.operators.portable import IdRange, Operators
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.rotary import HeadNorm, Qkv
from tests.ascend.support.no_device import DEVICE, HAS_NPU
from tests.ascend.support.rigs import CORES

BOTH = FusedOperators(CORES), Operators()
CLOSE = {"atol": 1e-2, "rtol": 1e-2}


@pytest.fixture(autouse=True, params=["device"] if HAS_NPU else ["interpreter", "numpy"])
def _run_on(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("tests.ascend.support.triton_on_cpu.settings.interpret", request.param == "interpreter")


def randn(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("heads", "dim", "rotary_dim", "normed", "gated"),
    [(20, 80, 80, False, False), (6, 128, 128, True, False), (3, 256, 64, True, True), (2, 96, 48, False, False)],
)
def test_norm_and_rotate(heads, dim, rotary_dim, normed, gated):
    table, joined = randn(9, rotary_dim).sin(), randn(2, 3, (1 + gated) * heads * dim + 4 * dim)
    query = joined[:, 1:2, : -4 * dim].contiguous().view(2, 1, heads, -1)[..., :dim]
    raw = Qkv(query, *joined[..., -4 * dim :].unflatten(-1, (4, dim)).chunk(2, 2))
    positions = ints([[1], [9]]), ints([[0, 1, 2], [8, 9, 10]])  # some past the table's end
    norms = [HeadNorm(1 + randn(dim) / 4 if normed else None, 1e-6, Operators().rms_norm) for _ in "qk"]
    rotaries = (each.rotary(table, interleaved=False) for each in BOTH)
    found, expected = (each.norm_and_rotate(raw, *map(each.angles, positions), *norms) for each in rotaries)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert all(part.is_contiguous() for part in found)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "fresh", "queries", "drafted"),
    [
        (4, 2, 64, 4, 1, [1, 1]),
        (9, 1, 80, 3, 3, [1]),
        (1, 1, 32, 10, 1, [1] * 10),
        (2, 1, 256, 2, 1, [3, 2]),
        (18, 3, 200, 3, 1, [1, 1]),
        (17, 1, 256, 3, 1, [1]),
    ],
    ids=["a head", "an earlier layer", "a long tail", "blocks", "two tiles of KV heads", "two tiles of a group"],
)
def test_the_tail(heads, kv_heads, dim, fresh, queries, drafted):
    shape = TailShape(num_visible=ints([fresh, 1, 2]), context_lens=ints([7, 3, 0]), room=sum(drafted))
    keys, values = randn(2, 3, fresh, kv_heads, dim)
    for row, count in enumerate(shape.num_visible.tolist()):
        keys[row, count:] = values[row, count:] = torch.nan
    tails = [each.tail(keys, values, shape) for each in BOTH]
    for length in [0, *drafted]:
        if length:
            new = randn(2, 3, length, kv_heads, dim)
            tails = [tail.extended(*new) for tail in tails]
        query, out = randn(2, 3, length or queries, heads, dim)
        lse = randn(heads, 3, length or queries).float().permute(1, 2, 0)  # strided, as FA3's is
        out[2], lse[2] = torch.nan, torch.inf
        found, expected = (tail.attend(query, Attended(out, lse)) for tail in tails)
        torch.testing.assert_close(found, expected, **CLOSE)
    with pytest.raises(ValueError, match=f"room for {sum(drafted)} drafted"):
        tails[0].extended(*new)


def test_joined_norms():
    left, right = (8 * randn(2, 2, 2100), randn(2100)), (randn(2, 2, 48) / 8, randn(48))
    torch.testing.assert_close(*(each.joined_norms(left, right, 1e-3) for each in BOTH), **CLOSE)


def test_joined_norms_look_up_the_left_input():
    left, right, rows = (randn(7, 48), randn(48)), (randn(2, 2, 48), randn(48)), ints([[6, 0], [2, 2]], torch.int64)
    torch.testing.assert_close(*(each.joined_norms(left, right, 1e-3, rows) for each in BOTH), **CLOSE)


def test_the_gate():
    x, joined = randn(2, 2, 20, 200), 8 * randn(2, 2, 21, 400)
    torch.testing.assert_close(*(each.gated(x, joined[:, :, :20, 200:]) for each in BOTH), **CLOSE)


@pytest.mark.parametrize("shift", [0, 1])
def test_unpack(shift):
    spans = [[0, 4, 9, 0], [4, 5, 1, 0], [5, 9, 300, 3], [9, 11, 40, 1], [0, 0, 0, 0]]  # the last is padding
    packed = torch.arange(20, dtype=torch.int32, device=DEVICE).view(5, 4)
    rows = ints(spans), ints([7, 8, 9, 10, 11], torch.int64), ints([0, 0, 128, 0, 128]), ints([[0]] * 5)
    inputs = RoundInputs(randn(5, 4, 8200), 100 + packed, 200 + packed, *rows)
    found, expected = (each.unpack(inputs, shift) for each in BOTH)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_shard_of_the_embedding():
    tokens, table = ints([[0, 9, 10], [14, 15, 99]], torch.int64), randn(8, 8200)
    assert torch.equal(*(each.embed_shard(tokens, table, 10, 5) for each in BOTH))


def test_the_best_of_all_ranks():
    # [rows, ranks, score | id]: this rank wins, loses, ties with an earlier one, and meets an id from nowhere.
    others = torch.tensor([[[1, 3], [0, 0], [-4, 25]], [[1, 3], [0, 0], [5, 25]], [[2, 3], [0, 0], [1, 25]]]).float()
    others = torch.cat([others, torch.tensor([[[9, 1e6], [0, 0], [0, 0]]])]).to(DEVICE)
    ranks = RankGroup(rank=1, size=3, sum=lambda offers: offers + others.view(offers.shape))
    score, index = torch.full((4, 1), 2).to(DEVICE, torch.float16), ints([[4]] * 4, torch.int64)
    for operators in BOTH:
        assert operators.best_of_ranks(ranks, score, index, IdRange(10, 10, 30), None).tolist() == [
            [14],
            [25],
            [3],
            [29],
        ]


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(2, [40]), (1, [130]), (2 * CORES + 1, [40]), (2, [64, 50, 0]), (2 * CORES + 1, [64, 50, 0])],
    ids=["one part", "several parts", "a large batch", "ranks", "ranks and a large batch"],
)
def test_the_best_of_all_logits(monkeypatch, rows, sizes):
    """Few distinct logits make many ties, and the padding after each rank's logits would win."""
    monkeypatch.setattr(fused, "TILE", 4)
    monkeypatch.setattr(fused, "LOGITS_IN_A_PART", 32 if len(sizes) > 1 else 48)
    logits = -(2 * randn(rows, 1, sum(sizes))).abs().round().sub(4).abs()
    target_ids = torch.randperm(1000)[: sum(sizes)].to(DEVICE)
    offers = []

    def sum_so_far(offer):
        offers.append(offer.clone())
        return sum(offers)

    for rank, own in enumerate(logits.split(sizes, -1)):
        ranks, ids = RankGroup(rank, len(sizes), sum_so_far), IdRange(sum(sizes[:rank]), sizes[rank], sum(sizes))
        found = BOTH[0].best_of_logits(ranks, torch.nn.functional.pad(own, (0, 5), value=9), ids, target_ids)
    assert torch.equal(found, target_ids[logits.argmax(-1)])
