"""The questions that only a device can answer. With none they run smaller, which keeps the tests themselves working.

The rest of a first run is in test_engine.py (the cache's layout, the host's lengths) and test_torchair.py.
"""

import faulthandler
import os
import sys
from importlib.metadata import version

import pytest
import torch
import torch_npu

from graph_proposer.capture.acl import AclBackend
from graph_proposer.round.attention.ascend import AscendGatherReader, TndReader
from graph_proposer.round.attention.reader import Context
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.fused import FusedOperators
from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.memory import bytes_taken_by
from tests.ascend.support.no_device import DEVICE, HAS_NPU
from tests.ascend.support.rigs import BLOCK_SIZE, CORES, ascend_rig, interleaved, needs_npu, readers_named, small_head
from tests.ascend.support.setups import SETUPS, WHERE, full_size_dispatcher
from tests.support.simulation import Simulation

ROUNDS = 1000 if HAS_NPU else 12
QUESTIONS = [
    "Explain how a hash table handles collisions.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show your work.",
    "Describe the water cycle to a child.",
]


def test_versions():
    found = {package: version(package) for package in ("torch", "torch_npu", "vllm", "vllm-ascend")}
    chip = torch_npu.npu.get_device_name() if HAS_NPU else "no NPU"
    print(f"{chip}, CANN {torch_npu.npu.utils.get_cann_version() or 'absent'}, {found}")
    assert found["torch_npu"].startswith("2.13.") and found["vllm-ascend"].startswith("0.35.")


def test_a_write_changes_its_slots_and_nothing_else():
    keys, values = interleaved(4, BLOCK_SIZE, 2, 128, **WHERE)
    keys.zero_(), values.zero_()
    slots, rows = [127, -1, 128, 511], torch.arange(1, 5).to(**WHERE)[:, None, None].expand(4, 2, 128)
    TndReader(keys, values).write(rows, -rows, torch.tensor(slots, device=DEVICE))
    expected = torch.zeros(4 * BLOCK_SIZE, 2, 128)
    expected[[127, 128, 511]] = torch.tensor([1.0, 3.0, 4.0])[:, None, None]
    assert torch.equal(keys.cpu().flatten(0, 1).float(), expected)
    assert torch.equal(values.cpu().flatten(0, 1).float(), -expected)


@pytest.mark.parametrize("kind", ["TND", "BSND", "FA3", "FlashAttn"])
@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("name", SETUPS)
def test_fused_attention_equals_the_gather_and_copies_no_cache(name, ranks, kind):
    setup, generator = SETUPS[name], torch.Generator().manual_seed(0)
    heads, kv_heads, longest = setup.heads // ranks, setup.kv_heads // ranks, setup.max_model_len if HAS_NPU else 640
    lengths, width = [0, 1, 127, 128, 129, 513, longest], longest // BLOCK_SIZE
    # A cache far larger than any workspace, so that a copy of it would show.
    blocks = (1 << 30) // (BLOCK_SIZE * kv_heads * setup.dim * 2) if HAS_NPU else 2 * width
    keys, values = torch.randn(blocks, 2, BLOCK_SIZE, kv_heads, setup.dim, **WHERE).unbind(1)
    table = torch.randint(blocks, (len(lengths), width), generator=generator, dtype=torch.int32).to(DEVICE)
    context = Context(table, torch.tensor(lengths, dtype=torch.int32, device=DEVICE), lengths)
    query = 3 * torch.randn(len(lengths), 1, heads, setup.dim, generator=generator).to(**WHERE)

    make_reader = readers_named(kind)
    if kind == "FlashAttn" and setup.dim == 80:
        pytest.skip("vllm-ascend leaves heads of that size to fused attention")

    def write_and_read():
        reader = make_reader(keys, values)
        reader.write(keys[0, :1].clone(), values[0, :1].clone(), table.new_zeros(1))
        return reader.open(context)(query)

    assert bytes_taken_by(write_and_read) < keys.nbytes // 2
    fused = write_and_read()
    gathered = AscendGatherReader(keys, values).open(context)(query)
    torch.testing.assert_close(fused.out[1:].float().cpu(), gathered.out[1:].cpu(), atol=3e-2, rtol=2e-2)
    torch.testing.assert_close(fused.lse[1:].cpu(), gathered.lse[1:].cpu(), atol=2e-2, rtol=1e-3)


@pytest.mark.parametrize("work", [lambda keys: keys.flatten(0, 1), lambda keys: keys[[0]]], ids=["flatten", "index"])
def test_a_copy_of_the_cache_would_be_seen(work):
    keys, _ = interleaved(8, BLOCK_SIZE, 2, 128, **WHERE)
    assert bytes_taken_by(lambda: work(keys)) >= keys.nbytes


def test_many_rounds_with_no_sync_across_buckets_and_beside_another_graph():
    """Captured at length 1 and replayed at long ones, where a lone row is split. One rig stands for the target."""
    stream, head = torch_npu.npu.Stream(), small_head(max_position_embeddings=1152)
    rigs = [ascend_rig(head, K, AclBackend(stream), [1, 4]) for _ in range(2)]
    sim = Simulation(*rigs)
    requests = sim.started(1100, 129, 3)
    batches = [sim.advance([request.verify(K, 1) for request in chosen]) for chosen in (requests[:1], requests)]
    # A repeated batch writes what is already there, so its drafts must repeat too.
    for rig in rigs:
        expected = [rig.propose(batch).tolist() for batch in batches]
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)  # a hung device ignores signals
    try:
        found = [[rig.propose(batches[turn % 2]).clone() for rig in rigs] for turn in range(ROUNDS)]
        assert all(drafts.tolist() == expected[turn % 2] for turn, both in enumerate(found) for drafts in both)
    finally:
        faulthandler.cancel_dump_traceback_later()
    sim.step(*(request.verify(K, 0) for request in requests))  # and the reference agrees


@needs_npu
def test_every_bucket_of_the_largest_head_is_captured():
    buckets = [1, 2, 4, *range(8, 257, 8)]
    dispatcher, _ = full_size_dispatcher(
        SETUPS["Qwen3-32B"], k=5, max_num_reqs=256, operators=FusedOperators(CORES), reader=TndReader
    )
    free = torch.npu.mem_get_info()[0]
    dummy_run(dispatcher, AclBackend(), buckets, show_progress=False)
    print(f"{len(buckets)} graphs took {(free - torch.npu.mem_get_info()[0]) >> 20} MiB")
    assert dispatcher.buckets == buckets


@needs_npu
@pytest.mark.skipif("MODEL" not in os.environ or "HEAD" not in os.environ, reason="set MODEL and HEAD, and TP if not 1")
def test_a_real_head_is_accepted_as_often_as_under_stock(tmp_path):
    def job(method):
        return {
            "model": os.environ["MODEL"],
            "speculative_config": {"method": method, "model": os.environ["HEAD"], "num_speculative_tokens": K},
            "tensor_parallel_size": int(os.environ.get("TP", 1)),
            "dtype": "auto",
            "skip_tokenizer_init": False,
            "max_model_len": 2048,
            "kv_cache_memory_bytes": None,
            # Long enough to be prefilled in chunks, with a start that the prefix cache can serve.
            "requests": [("Answer clearly and in full. " * 50 + question, 256) for question in 2 * QUESTIONS],
        }

    result = run_engines({method: job(method) for method in ("eagle3", "graph_eagle3")}, tmp_path)

    def accepted_a_round(method):
        steps = (step for step in result(method)["ranks"][0]["steps"] if step["steady"])
        counts = [len(row["states"]) - 1 for step in steps for row in step["rows"]]
        return sum(counts) / len(counts)

    stock, ours = accepted_a_round("eagle3"), accepted_a_round("graph_eagle3")
    print(f"drafts accepted a round: stock {stock:.2f}, ours {ours:.2f}")
    assert result("graph_eagle3")["ranks"][0]["handed_over"] is None
    assert ours >= 0.95 * stock  # rounding can send the two texts different ways
