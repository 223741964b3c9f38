"""Huawei's compiler on every Triton kernel that a round launches, with the arguments that real heads give it."""

import torch

from graph_proposer.kernels.lookup import triton_lookup
from graph_proposer.kernels.lookup.torch_lookup import Rows, Search
from graph_proposer.round.attention import fused_tail
from tests.ascend.support.lowering import launches as launches, parts, refusals
from tests.ascend.support.rigs import needs_stand_in
from tests.ascend.support.setups import SETUPS, family_dispatcher, full_size_dispatcher

pytestmark = needs_stand_in  # on a device the other tests compile them for real

RANKS = {"Qwen3-32B": 4, "Qwen3-30B-A3B": 4, "Llama-3.1-8B": 1}


def test_every_kernel_is_lowered_at_the_real_shapes(launches):
    for name, setup in SETUPS.items():
        for ranks in {1, RANKS[name]}:
            full_size_dispatcher(setup, setup.k, ranks=ranks, **parts())[0].run_eagerly([100] * 8)
    for family in ("MTP", "draft model"):
        family_dispatcher(family, 15, **parts())[0].run_eagerly([100] * 8, steps=2)
    kernels = "unpack", "joined_norms", "rotate", "attend", "embed_shard", "offer", "best_offer"
    assert refusals(launches) == {(name, None) for name in kernels}


def test_a_kernel_that_overflows_the_buffer_is_refused(launches, monkeypatch):
    monkeypatch.setattr(fused_tail, "TILE_ROWS", 64)
    monkeypatch.setattr(fused_tail, "TILE_PRODUCTS", 8 * fused_tail.TILE_PRODUCTS)
    full_size_dispatcher(SETUPS["Qwen3-30B-A3B"], 1, **parts())[0].run_eagerly([100])
    ((_, refusal),) = refusals([launch for launch in launches if launch["name"] == "attend"])
    assert refusal.startswith("ub overflow")


def test_lookups_kernels_are_lowered(launches):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    plain = Search(empty(8, 131_072), empty(8), None, 2, 151_936, True, None, None)
    logits, barred = empty(8, 3, 151_936, dtype=torch.bfloat16), empty(8, 131_072, dtype=torch.int8)
    slots, drafts = empty(8, dtype=torch.int64), empty(8, 3, dtype=torch.int64)
    sampling = plain._replace(barred=barred, greedy_only=False, logits=logits, logit_rows=empty(8))
    for search in (plain, sampling, sampling._replace(logits=logits.float())):
        triton_lookup.look_up(search, Rows(slots, empty(8), empty(8, dtype=torch.float32), 131_072, drafts, empty(8)))
    assert refusals(launches) == {("scan", None), ("replace", None)}
