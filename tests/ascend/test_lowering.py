"""Huawei's compiler on every Triton kernel that a round launches, with the arguments that real heads give it."""

from pathlib import Path

import pytest
import torch

from graph_proposer.kernels.lookup import triton_lookup
from graph_proposer.kernels.lookup.arguments import CLASSES, Answer, Rates, Ring, Rows, Search
from tests.ascend.support import slow_kernels
from tests.ascend.support.lowering import launches as launches, lowered, parts, refusals
from tests.ascend.support.rigs import needs_stand_in
from tests.ascend.support.setups import SETUPS, family_dispatcher, full_size_dispatcher

pytestmark = needs_stand_in  # on a device the other tests compile them for real

DOCS = Path(__file__).parents[2] / "docs" / "performance.md"
KERNELS = "unpack", "joined_norms", "rotate", "attend", "gated", "embed_shard", "offer", "best_offer"
RANKS = {"Qwen3-32B": 4, "Qwen3-30B-A3B": 4, "Llama-3.1-8B": 1}


def test_every_kernel_is_lowered_at_the_real_shapes(launches):
    for name, setup in SETUPS.items():
        for ranks in {1, RANKS[name]}:
            full_size_dispatcher(setup, setup.k, ranks=ranks, **parts())[0].run_eagerly([100] * 8)
    for family in ("MTP", "draft model"):
        family_dispatcher(family, 15, **parts())[0].run_eagerly([100] * 8, steps=2)
    assert refusals(launches) == {(name, None) for name in KERNELS}


@pytest.mark.parametrize("launches", ["A3", "950"], indirect=True)
def test_each_kernel_is_lowered_for_the_later_chips(launches):
    family_dispatcher("MTP", 3, **parts())[0].run_eagerly([100] * 8, steps=1)
    full_size_dispatcher(SETUPS["Qwen3-30B-A3B"], 1, ranks=4, **parts())[0].run_eagerly([100] * 8)
    one_of_each = {launch["name"]: launch for launch in reversed(launches)}
    assert refusals(list(one_of_each.values())) == {(name, None) for name in KERNELS}


def test_a_kernel_that_overflows_the_buffer_is_refused(launches):
    slow_kernels.double[(1,)](torch.empty(8, device="meta"), TILE=2**19)
    ((_, refusal),) = refusals(launches)
    assert refusal.startswith("ub overflow")


@pytest.mark.parametrize("launches", ["A2"], indirect=True)
def test_a_kernel_that_copies_one_element_at_a_time_is_refused(launches):
    x, indices = torch.empty(8, device="meta"), torch.empty(8, dtype=torch.int32, device="meta")
    slow_kernels.double[(1,)](x, TILE=1024)
    slow_kernels.gather[(1,)](x, indices, TILE=1024)
    slow_kernels.mark[(1,)](x, 7, 900, TILE=1024)
    slow = "it copies one element at a time"
    assert refusals(launches) == {("double", None), ("gather", slow), ("mark", slow)}


@pytest.mark.parametrize("launches", ["A2"], indirect=True)
def test_attend_takes_all_heads_of_a_request_at_once_and_the_docs_give_its_barriers(launches):
    full_size_dispatcher(SETUPS["Llama-3.1-8B"], 3, max_num_reqs=256, **parts())[0].run_eagerly([100] * 256)
    attend = [launch for launch in launches if launch["name"] == "attend"][-1]
    num_items = next(each for each in attend["arguments"] if isinstance(each, int))
    (work,) = lowered([attend])
    assert num_items == 256 and work["barriers"] <= 60
    assert f"{work['calls']} library calls and {work['barriers']} barriers" in DOCS.read_text()


def test_lookups_kernels_are_lowered(launches):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    plain = Search(empty(8, 131_072), empty(8), shortest=2, vocab_size=151_936, greedy_only=True)
    logits, barred = empty(8, 15, 151_936, dtype=torch.bfloat16), empty(8, 131_072, dtype=torch.int8)
    ring = Ring(empty(1 << 18), empty(1 << 18), empty(8), filled=999, cursor=99)
    rates = Rates(empty(2 * CLASSES, 2), empty(8, 15), empty(8, 15, dtype=torch.float32), corrects_head=True)
    full = plain._replace(barred=barred, greedy_only=False, logits=logits, logit_rows=empty(8), ring=ring, rates=rates)
    slots, temperature = empty(8, dtype=torch.int64), empty(8, dtype=torch.float32)
    head, drafts = empty(8, 3, dtype=torch.int64), empty(8, 15, dtype=torch.int64)
    for search in (plain, full, full._replace(logits=logits.float(), rates=rates._replace(corrects_head=False))):
        triton_lookup.look_up(search, Rows(slots, empty(8), empty(8), temperature, 131_072, head, drafts, empty(8)))
    triton_lookup.remember(full._replace(tokens=torch.empty(8, 64, dtype=torch.int32)), [Answer(*range(7))])
    assert refusals(launches) == {("scan", None), ("choose", None), ("keep", None)}
