"""Draft tokens inside real vLLM, against the reference and against the stock speculator."""

import pytest
import torch

from tests.engine import models
from tests.engine.harness import K, assert_same_drafts, run_engine
from tests.engine.heads import HEADS
from tests.support.heads import random_head

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.next_vllm
def test_drafts_equal_the_reference_and_stock(shared_run, head):
    ours, stock = shared_run(head, "graph_eagle3"), shared_run(head, "eagle3")
    assert ours.report["handed_over"] is None
    ours.assert_matches_reference(HEADS[head])
    assert ours.drafts() == stock.drafts()


@pytest.mark.parametrize(("head", "counts"), [("none", {0}), ("some", {0, 1, 2, 3}), ("all", {K})])
def test_the_heads_get_none_some_and_all_accepted(shared_run, head, counts):
    assert set(shared_run(head, "graph_eagle3").accepted_counts()) == counts


@pytest.mark.next_vllm
def test_a_steady_round_is_one_replay_and_no_host_sync(shared_run):
    """The recorder runs every propose of ours under forbid_host_sync."""
    steady = [step for step in shared_run("none", "graph_eagle3").report["steps"] if step["steady"]]
    fitting = [step for step in steady if step["num_reqs"] <= 4]
    assert len(fitting) > 5 and any(step["padded"] for step in fitting)
    assert all((step["replays"], step["fallbacks"]) == (1, 0) for step in fitting)


def test_the_workload_reaches_the_fallbacks_and_the_prefix_cache(shared_run):
    run = shared_run("none", "graph_eagle3")
    assert run.report["buckets"] == [1, 4] and run.report["stock_graphs"] == 0
    assert run.report["fallbacks"] >= {"mixed_batch", "chunked_prefill", "oversize_batch", "prefill"}
    assert run.cached_tokens >= 64


@pytest.mark.parametrize(
    "setting",
    [
        {"enforce_eager": True, "compilation_config": None},
        {"speculative": {"enforce_eager": True}},
        {"compilation_config": {"cudagraph_mode": "NONE"}},
    ],
    ids=["engine", "speculative config", "mode NONE"],
)
def test_without_graphs_the_same_maths_runs_eagerly(folders, shared_run, setting):
    run = run_engine(folders["target"], folders["some"], **setting)
    assert run.report["buckets"] == [] and "no_graphs" in run.report["fallbacks"]
    assert run.drafts() == shared_run("some", "eagle3").drafts()


@pytest.mark.parametrize(
    ("backend", "head"), [("replay", "variants"), pytest.param("inductor", "none", marks=pytest.mark.soak)]
)
def test_tensor_parallel_ranks_draft_as_one_rank_does(folders, shared_run, backend, head):
    options = {"backend": backend, "buckets": [6]}
    run = run_engine(folders["target"], folders[head], options=options, tensor_parallel_size=2)
    assert all(rank["buckets"] == [6] for rank in run.ranks)
    assert run.drafts(0) == run.drafts(1)
    assert_same_drafts(run, shared_run(head, "eagle3"))


def test_bfloat16_on_inductor(folders):
    options = {"backend": "inductor", "buckets": [6]}
    run = run_engine(folders["target"], folders["none"], options=options, dtype="bfloat16")
    run.assert_matches_reference(HEADS["none"].to(torch.bfloat16), tie=24 * torch.finfo(torch.bfloat16).eps)


def test_preemption_without_async_scheduling(folders):
    small_cache = {"num_gpu_blocks_override": 8, "enable_prefix_caching": False, "scheduler_reserve_full_isl": False}
    run = run_engine(folders["target"], folders["some"], **small_cache, async_scheduling=False)
    proposals = run.report["proposals"]
    starts = [[p.start for p in proposals if p.request_id == name] for name in {p.request_id for p in proposals}]
    assert any(positions != sorted(positions) for positions in starts), "nothing was preempted"
    run.assert_matches_reference(HEADS["some"])


def test_a_config_that_only_stock_can_vouch_for(folders, tmp_path):
    config = {
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        "eagle_config": {"use_aux_hidden_state": False},
        "head_dim": 16,  # so its cache pages differ from the target's
    }
    head = models.save(random_head(**config), tmp_path)
    ours, stock = (run_engine(folders["target"], head, method) for method in ("graph_eagle3", "eagle3"))
    assert ours.report["handed_over"] is None
    assert ours.drafts() == stock.drafts()


def test_k_that_changes_with_the_batch_size(folders):
    schedule = {"num_speculative_tokens_per_batch_size": [(1, 2, K), (3, 3, 0), (4, 6, 1)]}
    run = run_engine(folders["target"], folders["some"], speculative=schedule)
    assert {len(drafts) for drafts in run.drafts().values()} == {1, K} and "no_drafts" in run.report["fallbacks"]
    run.assert_matches_reference(HEADS["some"])


def test_a_handover_is_the_stock_speculator_with_its_graphs(folders, shared_run):
    run = run_engine(folders["target"], folders["some"], enable_lora=True)
    stock = shared_run("some", "eagle3")
    assert run.report["handed_over"] == "LoRA" and run.report["buckets"] is None
    assert run.report["stock_graphs"] == stock.report["stock_graphs"] > 0
    assert run.drafts() == stock.drafts()
