"""Every family inside vllm-ascend's engine, held to vllm-ascend's own draft module run on the whole text."""

from functools import partial

import pytest
import torch

from tests.ascend.support.engine import K, run_engines, workload
from tests.ascend.support.families import hybrid_qwen3_5, widened
from tests.engine import families

TIE = 24 * torch.finfo(torch.float16).eps
GE = {"backend": "torchair"}
CONNECTOR = {
    "kv_connector": "NotingConnector",
    "kv_connector_module_path": "tests.ascend.support.connector",
    "kv_role": "kv_both",
}
# The checkpoints, the class that vllm-ascend loads, the backend asked for and the one that results.
CASES = {
    "EAGLE-3": (families.eagle3, "AscendEagle3LlamaForCausalLM", GE, "acl"),
    "EAGLE": (families.eagle, "EagleLlamaForCausalLM", GE, "torchair"),
    "GLM-4 MoE": (families.glm4_moe, "Glm4MoeMTP", GE, "acl"),
    "Qwen3.5": (hybrid_qwen3_5, "Qwen3_5MoeMTP", {}, "acl"),
    "draft model": (partial(families.draft_model, "LlamaForCausalLM", "llama"), "TransformersForCausalLM", {}, "acl"),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("families"), {}
    for name, (create, _, options, _) in CASES.items():
        pair = widened(create())
        target, draft = pair.save(folder / name)
        speculative = {"method": f"graph_{pair.method}", "model": draft, "num_speculative_tokens": K}
        speculative["speculator_options"] = options | {"buckets": [4]}
        jobs[name] = {"model": target, "speculative_config": speculative, "judged": True, "then": "held_to_stock"}
    outlasting = [(prompt, count + 12 * (len(prompt) == 1)) for prompt, count in workload()]
    jobs["EAGLE-3"] |= {"kv_transfer_config": CONNECTOR, "requests": outlasting}
    jobs["EAGLE-3"]["planted"] = ["failing_torchair", "stock_may_capture"]
    # A lone request gets no drafts. Stock then writes the cache of this draft's two layers, with a graph of its own.
    jobs["EAGLE-3"]["speculative_config"]["num_speculative_tokens_per_batch_size"] = [(1, 1, 0), (2, 4, K)]
    jobs["Qwen3.5"]["enable_prefix_caching"] = False  # for linear attention it needs triton-ascend
    jobs["GLM-4 MoE"]["speculative_config"]["draft_sample_method"] = "probabilistic"
    jobs["EAGLE"]["then"] = "misread"
    return run_engines(jobs, folder)


@pytest.mark.parametrize("name", CASES)
def test_a_family_passes_its_self_check_and_replays(engine, name):
    run, (_, draft_class, options, backend) = engine(name), CASES[name]
    (report,) = run["ranks"]
    assert (report["draft_class"], report["handed_over"]) == (draft_class, None)
    assert bool(report["stock_graphs"]) == (name == "EAGLE-3")
    assert "tensors were not compared" not in run["log"] and "FAULT" not in run["log"]
    assert run["self_check"] == ("stepped_down" if backend != options.get("backend", "acl") else "passed")
    assert (report["backend"], report["buckets"]) == (backend, [4])
    parts = ("AscendOperators", "BsndReader") if name.startswith("EAGLE") else ("FusedOperators", "TndReader")
    assert (report["operators"], report["reader"]) == parts
    assert report["replays"] >= sum(step["steady"] for step in report["steps"]) >= 3


@pytest.mark.parametrize("name", CASES)
def test_a_familys_drafts_are_those_of_its_module(engine, name):
    run = engine(name)
    (report,) = run["ranks"]
    assert len(run["shortfalls"]) >= 8 * K and max(run["shortfalls"]) <= TIE
    assert {"chunked_prefill", "mixed_batch"} <= report["fallbacks"]
    assert len({row["rejected"] for step in report["steps"] if step["steady"] for row in step["rows"]}) > 1


@pytest.mark.parametrize("name", ["Qwen3.5", "draft model"])
def test_a_round_is_one_replay_with_a_task_for_each_layer_and_step(engine, name):
    (report,) = engine(name)["ranks"]
    tasks = K * len(report["layers"])
    costs = [step["costs"] for step in report["steps"] if step["steady"]]
    assert {(cost["replays"], cost.get("task updates", 0), cost.get("eager projections")) for cost in costs} == {
        (1, tasks, None)
    }


@pytest.mark.parametrize("name", [name for name in CASES if name != "EAGLE"])
def test_a_sound_round_agrees_with_stock_on_real_steps(engine, name):
    run = engine(name)
    assert run["then"]["graph_proposer_stock_rounds_total"]["eager"] >= 2
    assert "differs from stock's" not in run["log"]


def test_a_round_that_misreads_real_steps_gives_way_to_stock(engine):
    metrics = engine("EAGLE")["then"]
    assert metrics["graph_proposer_backend"]["stock: audit"] == metrics["graph_proposer_audits_total"]["mismatch"] == 1


def test_a_hybrid_targets_blocks_are_larger_than_the_caches(engine):
    (report,) = engine("Qwen3.5")["ranks"]
    assert report["cache"][0][1] == 128 and report["block_sizes"][-1] == 256


def test_a_failed_capture_on_torchair_steps_down_to_acl(engine):
    assert "bucket 4 on torchair was dropped (capture failed: RuntimeError: planted)" in engine("EAGLE-3")["log"]


def test_experts_and_the_sampler_step_down_to_acl(engine):
    assert "steps down to acl, because the round has experts" in engine("GLM-4 MoE")["log"]


def test_a_connector_hears_of_each_layer_once_a_step_and_after_its_write(engine):
    (report,) = engine("EAGLE-3")["ranks"]
    waits = [("wait", name) for name in report["layers"]]
    rest = [[("written", ""), ("attention", ""), ("save", name)] for name in report["layers"]]
    by_stock = [waits[0], *rest[0], waits[1], *rest[1]]
    # Only the last wait's early save is still pending.
    by_us = [*waits, *rest[0], *rest[1][::2]]
    assert {"no_drafts", "mixed_batch"} <= report["fallbacks"]
    for step in report["steps"]:
        by_others = by_stock if len(step["rows"]) > 1 else []  # a lone request gets stock's graph, which calls no hook
        assert step["connector"] == (by_us if step["steady"] else by_others)
    assert by_stock in [step["connector"] for step in report["steps"]]


def test_experts_in_an_earlier_layer_would_route_every_fresh_row(engine):
    assert engine("EAGLE-3")["ranks"][0]["refusals"]["all-to-all from 9 tokens"] == [3, 8, 9]


def test_a_connector_that_loads_by_layer_leaves_several_layers_to_stock(engine):
    refusals = engine("EAGLE-3")["ranks"][0]["refusals"]
    assert refusals["layer-wise pool"] == "a draft of several layers with a KV connector that loads by layer"
    assert refusals["pool"] is None
