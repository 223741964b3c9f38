"""Ascend's operators against the portable ones, the readers' limits, and that the CPU kernels enforce theirs."""

from functools import partial

import pytest
import torch
import torch_npu

from graph_proposer.capture.acl import AclBackend
from graph_proposer.round.attention.ascend import (
    AscendGatherReader,
    BsndReader,
    TndReader,
    as_pages,
    why_not_bsnd,
    why_not_tnd,
)
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Context
from graph_proposer.round.batch import Batch
from graph_proposer.round.operators.ascend import AscendInt8Operators, AscendOperators
from graph_proposer.round.operators.fused import FusedInt8Operators
from graph_proposer.round.operators.portable import Dense, Operators
from tests.ascend.support import kernels
from tests.ascend.support.launches import Launches
from tests.ascend.support.no_device import DEVICE
from tests.ascend.support.rigs import CORES, ascend_rig, fa3_readers, interleaved, needs_stand_in, small_head
from tests.support.rig import vllm_cache
from tests.support.simulation import Simulation


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


@pytest.mark.parametrize(("rows", "heads", "dim"), [(1024, 4, 64), (1, 1000, 8), (1, 2, 896)])
def test_rotary_takes_more_than_its_operator_does(rows, heads, dim):
    x, angles = randn(rows, 2, heads, dim), randn(rows, 2, 1, dim)
    rotaries = (each.rotary(angles[0, 0], interleaved=False) for each in (AscendOperators(), Operators()))
    found, expected = (each.rotate(x, angles.cos(), angles.sin()) for each in rotaries)
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_int8_is_close_in_every_channel_whatever_its_size(dtype):
    sizes = torch.tensor([0, 0.01, 1, 30], dtype=dtype, device=DEVICE).repeat(16)
    dense, x = Dense(randn(64, 256, dtype=dtype) * sizes[:, None], randn(64, dtype=dtype) * sizes), randn(3, 2, 256)
    found, expected = (each.linear(dense)(x.to(dtype)).float() for each in (AscendInt8Operators(), Operators()))
    assert ((found - expected).abs() <= 0.05 * 256**0.5 * sizes).all()  # of a typical output
    assert not torch.equal(found, expected)


def test_int8_leaves_a_layer_that_its_operator_cannot_take():
    dense, x = Dense(randn(65_536, 16)), randn(1, 1, 16)
    assert torch.equal(AscendInt8Operators().linear(dense)(x), Operators().linear(dense)(x))


def test_int8_refuses_float32():
    with pytest.raises(ValueError, match="float16 or bfloat16"):
        AscendInt8Operators().linear(Dense(randn(16, 16, dtype=torch.float32)))


def test_an_int8_graph_mostly_drafts_what_the_plain_head_does():
    head = small_head()
    rigs = ascend_rig(head, 3, AclBackend(), [10], operators=FusedInt8Operators(CORES)), ascend_rig(head, 3)
    sim = Simulation(*rigs)
    requests = [sim.request(length) for length in range(5, 15)]
    agreed = []
    for step in range(6):
        batch = sim.advance([request.verify(3, step % 4) if step else request.prefill() for request in requests])
        quantized, plain = (rig.propose(batch)[:, 0] for rig in rigs)
        agreed += (quantized == plain).tolist()
    assert sum(agreed) >= 0.85 * len(agreed)


def test_pages_are_views_of_the_cache():
    keys, values = interleaved(5, 128, 2, 64, dtype=torch.float16, device=DEVICE)
    pages = as_pages(keys, values)
    assert pages.per_block == 2 and pages.keys.is_contiguous() and pages.values.is_contiguous()
    assert (pages.keys[6].data_ptr(), pages.values[8].data_ptr()) == (keys[3].data_ptr(), values[4].data_ptr())


@pytest.mark.parametrize("kind", ["TND", "BSND", "FA3"])
@pytest.mark.parametrize(
    ("query_len", "heads", "kv_heads", "dim"),
    [(5, 16, 8, 128), (4, 8, 2, 256), (6, 64, 8, 80), (17, 8, 1, 64), (3, 64, 1, 64)],
    ids=["one call", "head size 256", "over 256 heads", "over 64 a KV head", "one query a call"],
)
def test_fused_attention_reads_for_several_queries_as_gathering_does(query_len, heads, kv_heads, dim, kind):
    cache, lengths = randn(4, 2, 128, kv_heads, dim).unbind(1), [130, 0, 7]
    table, on_device = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([[3, 1], [0, 0], [2, 0]], lengths))
    context, query = Context(table, on_device, lengths), 2 * randn(3, query_len, heads, dim)
    fused = {"TND": TndReader, "BSND": BsndReader}.get(kind) or fa3_readers()
    found, expected = (reader(*cache).open(context)(query) for reader in (fused, AscendGatherReader))
    torch.testing.assert_close(found.out[::2].float(), expected.out[::2], atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(found.lse[::2], expected.lse[::2], atol=1e-2, rtol=1e-3)


def test_a_graph_on_fa3_follows_the_lengths_in_every_layer_and_for_every_query_length():
    fa3, caches = fa3_readers(), [randn(4, 2, 128, 2, 64 + 16 * layer)[..., :64].contiguous() for layer in range(2)]
    readers, queries = [fa3(*cache.unbind(1)) for cache in caches], (randn(3, 4, 4, 64), randn(3, 1, 4, 64))
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([[3, 1], [2, 0], [0, 0]], [0] * 3))

    def read(readers, buffers, host_lengths):
        context = Context(*buffers, host_lengths)
        return tuple(reader.open(context)(query).out[:2].float() for reader in readers for query in queries)

    replay = AclBackend().capture(partial(read, readers), (table, lengths), [0] * 3)
    (before_replay,) = {reader.before_replay for reader in readers}
    for real_rows in ([200, 7], [1, 128]):
        lengths[:2] = torch.tensor(real_rows)
        before_replay(lengths[:2], 3)
        expected = read([reader.portable() for reader in readers], (table, lengths), [0] * 3)
        torch.testing.assert_close(replay([0] * 3), expected, atol=1e-2, rtol=1e-2)


def test_tnd_reads_the_last_block_of_a_cache_past_4_gib_in_place():
    # On a CPU only the pages that are written take memory.
    keys, values = interleaved(8200, 128, 8, 128, dtype=torch.float16, device=DEVICE)
    keys[-1], values[-1] = randn(128, 8, 128), 3
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([[8199]], [100]))
    assert why_not_bsnd(as_pages(keys, values), 8, 128) and not why_not_tnd(as_pages(keys, values), 8)
    out = TndReader(keys, values).open(Context(table, lengths, [100]))(randn(1, 1, 8, 128)).out
    torch.testing.assert_close(out, torch.full_like(out, 3), atol=1e-2, rtol=0)


@needs_stand_in
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, Launches])
def test_our_code_may_not_index_the_strided_cache(mode):
    reader, rows = GatherReader(*interleaved(4, 128, 2, 64)), torch.zeros(1, 2, 64)
    one = torch.ones(1, dtype=torch.int32)
    with mode(), pytest.raises(kernels.LimitError, match="strided cache"):
        reader.open(Context(one[None], one, [1]))
    with mode(), pytest.raises(kernels.LimitError, match="strided cache"):
        reader.write(rows, rows, one)


def test_the_tokens_of_a_large_batch_are_shifted_with_no_write_on_the_ai_cpu():
    tokens = torch.arange(2 * 101, dtype=torch.int32, device=DEVICE)  # two a request
    batch = Batch(**dict.fromkeys(Batch._fields))._replace(
        token_ids=tokens,
        query_ends=tokens[1::2] + 1,
        num_rejected=tokens.new_zeros(101),
        next_tokens=tokens[1::2].long() + 1000,
    )
    shifted = batch.shifted_tokens()
    assert shifted.dtype == torch.int64
    assert shifted.view(101, 2).tolist() == [[second, second + 1000] for second in range(1, 202, 2)]


def test_another_cache_layout_is_refused():
    with pytest.raises(ValueError, match="not made of whole pages"):
        TndReader(*vllm_cache(5, 128, 2, 64))


@pytest.mark.parametrize(
    ("change", "reason", "layouts"),
    [
        ({}, None, ""),
        ({"dtype": torch.float32}, "a cache of torch.float32", "TND BSND"),
        ({"block_size": 24}, "blocks of 24 positions", "TND BSND"),
        ({"dim": 272, "blocks": 8}, "heads of size 272", "TND"),
        ({"dim": 576}, "heads of size 576", "TND BSND"),
        ({"heads": 128, "kv_heads": 1}, "128 heads over 1 KV heads", "TND BSND"),
        ({"context": 262_145}, "contexts of 262145 positions", "BSND"),
        ({"blocks": 8193}, "a cache of 2 ** 31 elements or more", "BSND"),
        ({"blocks": 16_384}, "a cache of 2 ** 31 elements or more", "BSND"),
        ({"blocks": 16_385}, "a cache of 2 ** 3", "TND BSND"),
    ],
)
def test_what_fused_attention_cannot_take(change, reason, layouts):
    case = {"blocks": 8192, "block_size": 128, "kv_heads": 8, "dim": 128, "heads": 32, "context": 262_144} | change
    shape = (case[name] for name in ("blocks", "block_size", "kv_heads", "dim"))
    pages = as_pages(*interleaved(*shape, dtype=case.get("dtype", torch.bfloat16), device="meta"))
    found = {"TND": why_not_tnd(pages, case["heads"]), "BSND": why_not_bsnd(pages, case["heads"], case["context"])}
    assert [layout for layout in found if found[layout]] == layouts.split()
    assert all(found[layout].startswith(reason) for layout in layouts.split())


def attend(query=(2, 1, 4, 64), cache=(4, 128, 128), dtype=torch.float16, stride=1, **changes):
    options = {
        "input_layout": "BSND", "num_heads": query[-2], "num_key_value_heads": 2, "block_size": cache[1],
        "block_table": torch.zeros(2, 1, dtype=torch.int32), "actual_seq_lengths_kv": [1, 8],
    }  # fmt: skip
    pages = torch.zeros(cache, dtype=dtype)[::stride]
    torch_npu.npu_fused_infer_attention_score(torch.zeros(query, dtype=dtype), pages, pages, **options | changes)


def scatter(slots=(0, -1), cache_mode="Norm"):
    rows, caches = torch.zeros(2, 2, 64), interleaved(2, 128, 2, 64)
    torch_npu.npu_scatter_pa_kv_cache(rows, rows, *caches, torch.tensor(slots), cache_mode=cache_mode)


# The limits that the readers and operators are written around, and that torch_npu's own shape functions let through.
BREACHES = {
    "float16 or bfloat16": lambda: attend(dtype=torch.float32),
    "contiguous": lambda: attend(stride=2),
    "head counts": lambda: attend(query=(2, 1, 130, 64)),
    "256 in TND": lambda: attend((2, 4, 272), (4, 128, 544), input_layout="TND", actual_seq_lengths=[1, 2]),
    "cumulative": lambda: attend((2, 4, 64), input_layout="TND", actual_seq_lengths=[1, 1]),
    "covers the longest row": lambda: attend(actual_seq_lengths_kv=[1, 129]),
    "block ids": lambda: attend(block_table=torch.full((2, 1), 4, dtype=torch.int32)),
    "the default mode, a cache of 5 dimensions": lambda: scatter(cache_mode="PA_NZ"),
    "no repeated slot": lambda: scatter(slots=(3, 3)),
    "fewer than 1,000": lambda: torch_npu.npu_rotary_mul(*[randn(1000, 1, 1, 8)] * 3),
    "a contiguous floating input": lambda: torch_npu.npu_swiglu(randn(4, 8)[:, :4]),
}


@needs_stand_in
@pytest.mark.parametrize("limit", BREACHES)
def test_a_kernel_refuses_what_its_documentation_rules_out(limit):
    with pytest.raises(kernels.LimitError, match=limit):
        BREACHES[limit]()
