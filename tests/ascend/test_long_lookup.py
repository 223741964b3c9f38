"""A short head, a long lookup and earlier answers in vllm-ascend's engine, with our round and with stock's graphs."""

import random

import pytest
import torch

from tests.ascend.support import models
from tests.ascend.support.engine import run_engines
from tests.support.blocks import BlockReference, random_block
from tests.support.lookup_recorder import Record
from tests.support.reference import Reference

K, HEAD_STEPS, SHORTEST, BLOCK = 15, 3, 4, 128
TIE = 24 * torch.finfo(torch.float16).eps
RECORDERS = {
    "our round": "tests.support.lookup_recorder.LookupRecorder",
    "stock": "tests.ascend.support.handed_over.HandedOver",
}
BLOCK_DRAFT = random_block("dspark", **models.SHAPE)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("long lookup"), random.Random(0)
    # The target writes only the first four tokens. Three requests outgrow one block, and the cache has four.
    lengths = [(BLOCK - 22, 24)] * 3 + [(10, 2)] * 8 + [(9, 12)] * 2
    requests = [(rng.choices(range(4, 256), k=size - 8) + rng.choices(range(4), k=8), count) for size, count in lengths]
    options = {"head_steps": HEAD_STEPS, "lookup": SHORTEST, "history": "scoped", "control_rounds": False}
    head = {"method": "graph_eagle3", "model": models.save(models.head(), folder / "head")}
    block = {"method": "graph_dspark", "model": models.save(BLOCK_DRAFT, folder / "block")}
    drafts = {"head": head, "adaptive": head | {"enable_adaptive_verification": True}, "block": block}
    job = {
        "model": models.save(models.target(), folder / "target"),
        "sampling": {"temperature": 0, "extra_args": {"history_scope": "a"}},
        "first": "shrink_the_ring",
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [3]},
        "requests": requests, "max_num_seqs": 3, "max_num_batched_tokens": 256, "async_scheduling": True,
        "num_gpu_blocks_override": 5, "scheduler_reserve_full_isl": False,
    }  # fmt: skip
    jobs = {
        f"{draft}, {drafter}": job
        | {"worker_extension_cls": recorder}
        | {"speculative_config": speculative | {"num_speculative_tokens": K, "speculator_options": options}}
        for draft, speculative in drafts.items()
        for drafter, recorder in RECORDERS.items()
    }
    jobs["adaptive, our round"]["worker_extension_cls"] = "tests.ascend.support.set_costs.SetCosts"
    run = run_engines(jobs, folder)
    return lambda name: Record(run(name)["ranks"][0], run(name)["texts"])


@pytest.mark.parametrize("drafter", RECORDERS)
def test_drafts_follow_the_rule_whatever_the_scheduler_does(engine, drafter):
    record = engine(f"head, {drafter}")
    assert bool(record.report["handed_over"]) == (drafter == "stock")
    seen = record.assert_follows_the_rule(K, SHORTEST)
    assert {"replaced", "appended", "from history", "chunks", "resumed", "laps"} <= set(seen)
    # After a rejection, vllm-ascend's later steps attend to the rejected positions too.
    steps = 1 if drafter == "stock" else None
    record.assert_head_matches(Reference(models.head().to(torch.float16)), tie=TIE, steps=steps)


def test_stocks_graph_holds_only_the_heads_steps(engine):
    """Each pass of this head has one task of attention."""
    report = engine("head, stock").report
    assert report["tasks"] == {HEAD_STEPS - 1} and report["counts"]["stock_rounds", "full"] >= 5


@pytest.mark.soak
@pytest.mark.parametrize("drafter", RECORDERS)
def test_a_block_keeps_its_length(engine, drafter):
    record = engine(f"block, {drafter}")
    assert "appended" in record.assert_follows_the_rule(K, SHORTEST)
    reference = BlockReference(BLOCK_DRAFT.to(torch.float16), models.target().to(torch.float16), HEAD_STEPS)
    record.assert_head_matches(reference, tie=TIE)


@pytest.mark.soak
def test_adaptive_verification_in_our_round(engine):
    record = engine("adaptive, our round")
    assert not record.report["handed_over"] and len({row.num_verified for row in record.rows}) > 3
    record.assert_follows_the_rule(K, SHORTEST)
    record.assert_head_matches(Reference(models.head().to(torch.float16)), tie=TIE)
