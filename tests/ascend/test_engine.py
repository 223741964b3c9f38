"""The speculator inside vllm-ascend's real engine, worker and model runner, from loading to the last decode."""

import re
from pathlib import Path

import pytest
import torch

from tests.ascend.support import models
from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.no_device import HAS_NPU
from tests.ascend.support.rigs import needs_stand_in
from tests.support.reference import Reference

SPECULATOR = "graph_proposer.serving.ascend.AscendGraphEagle3Speculator"
DOCS = Path(__file__).parents[2] / "docs" / "ascend.md"
TIE = 24 * torch.finfo(torch.float16).eps
HAS_TWO_RANKS = not HAS_NPU or torch.npu.device_count() > 1

EXAMPLES = {  # k, ranks, max_model_len, graphs, sampling
    "serve-qwen3-32b.sh": (4, 4, 4096, "FULL_DECODE_ONLY", None),
    "serve-llama-3.1-8b.sh": (5, 1, 32_768, "FULL_DECODE_ONLY", None),
    "offline-qwen3-30b-a3b.py": (3, 4, 40_960, "FULL_DECODE_ONLY", (0.8, 0.95)),
    "offline-qwen3-30b-a3b.py --enforce-eager": (3, 4, 40_960, "NONE", (0.8, 0.95)),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    target, head = models.save(models.target(), folder / "target"), models.save(models.head(), folder / "head")
    long = models.target()._replace(config=models.target().config | {"max_position_embeddings": 40_960})
    long = models.save(long, folder / "long")

    def job(method="graph_eagle3", options=None, **settings):
        speculative = {"method": method, "model": head, "num_speculative_tokens": K}
        return {"model": target, "speculative_config": speculative | (options or {})} | settings

    torchair = {"speculator_options": {"backend": "torchair"}}
    warm_up = {"enable_jit_warmup": True}  # it proposes before there are graphs, and so starts the self-check
    jobs = {
        "ours": job(kernel_config=warm_up),
        "stock": job("eagle3"),
        "nz": job(options=torchair, additional_config={"weight_nz_mode": 2}, first="stop_syncing_lengths"),
        "int8": job(
            options={"speculator_options": {"quantization": "int8"}}, enforce_eager=True, kernel_config=warm_up
        ),
    }
    if HAS_TWO_RANKS:
        jobs["sharded"] = job(options=torchair, tensor_parallel_size=2)
    if HAS_NPU:  # each needs CANN to run at all
        for mode in ("ge", "npugraph_ex"):
            jobs[mode] = job(options={"speculator_options": {"backend": "torchair", "torchair_mode": mode}})
    jobs |= {example: {"example": example, "model": long, "head": head} for example in EXAMPLES}
    return run_engines(jobs, folder)


def rows(run, rank=0):
    return [row for step in run["ranks"][rank]["steps"] for row in step["rows"]]


def assert_drafts_match_the_reference(run, tie=TIE):
    reference, states, checked = Reference(models.head().to(torch.float16)), {}, 0
    for row in rows(run):
        history = states.setdefault(row["request"], [])
        history[row["context"] :] = row["states"]
        text = run["texts"][row["request"]]
        if row["drafts"] and len(history) < len(text):  # async scheduling runs a step past a request's end
            scores = reference.scores(torch.stack(history), text[: len(history) + 1], row["drafts"][:-1])
            shortfall = scores.max(1).values - scores[range(K), row["drafts"]]
            assert shortfall.max() <= tie, f"after {len(history)}: {row['drafts']}, not {scores.argmax(1).tolist()}"
            checked += 1
    assert checked >= 12


def steady_costs(run):
    return [step["costs"] for step in run["ranks"][0]["steps"] if step["steady"]]


def test_vllm_ascend_builds_loads_and_captures_ours(engine):
    (report,) = engine("ours")["ranks"]
    assert report["classes"] == ["NPUModelRunner", "AscendGraphEagle3Speculator", "AscendBlockTables"]
    assert {step["batch_class"] for step in report["steps"]} == {"AscendInputBatch"}
    assert (report["handed_over"], report["backend"], report["buckets"]) == (None, "acl", [1, 4])
    assert report["on_runners_stream"] == [True, True] and report["stock_graphs"] == 0


@pytest.mark.parametrize("name", ["ours", "nz", "int8", *["sharded"] * HAS_TWO_RANKS])
def test_the_self_check_passes_on_ascends_kernels(engine, name):
    run = engine(name)
    assert run["self_check"] == "passed"
    assert all(report["operators"].startswith("Ascend") for report in run["ranks"])


def test_the_cache_alternates_keys_and_values_and_fused_attention_reads_it(engine):
    (report,) = engine("ours")["ranks"]
    (_, *block), strides = report["cache"]
    print(f"cache {report['cache']}, attention {report['attn_architecture']}")
    assert block == [128, 2, 128] and strides[0] == 2 * 128 * 2 * 128
    assert report["reader"] == ("AscendGatherReader" if report["attn_architecture"] == "FA3" else "AscendReader")


def test_drafts_match_the_reference_through_chunked_prefill_padding_and_rejections(engine):
    run = engine("ours")
    assert_drafts_match_the_reference(run)
    (report,) = run["ranks"]
    assert {"chunked_prefill", "mixed_batch"} <= report["fallbacks"]
    assert any(step["padded"] for step in report["steps"])
    assert {0, K} < {row["rejected"] for step in report["steps"] if step["steady"] for row in step["rows"]}


def test_the_hosts_lengths_equal_the_devices_after_rejections(engine):
    (report,) = engine("ours")["ranks"]
    if report["reader"] != "AscendReader":
        pytest.skip("this attention backend keeps no exact lengths on the host")
    for step in report["steps"]:
        assert step["host_contexts"] == [row["context"] for row in step["rows"]]


def test_drafts_equal_stocks_until_a_rejection_leaves_it_stale_slots(engine):
    def first_drafts(run):
        return {row["request"]: row["drafts"] for row in reversed(rows(run)) if row["drafts"]}

    assert first_drafts(engine("ours")) == first_drafts(engine("stock"))
    assert len(first_drafts(engine("ours"))) == 3


def test_a_round_is_one_replay_and_the_cache_write(engine):
    """The recorder also runs each of our proposals under forbid_host_sync."""
    costs = steady_costs(engine("ours"))
    assert len(costs) >= 5
    for cost in costs:
        assert cost.keys() - {"task updates"} == {"replays", "eager cache writes", "eager launches"}
        assert (cost["replays"], cost["eager cache writes"]) == (1, 1)


@needs_stand_in
def test_the_docs_give_the_counts_that_both_speculators_make(engine):
    counted = [steady_costs(engine(name)) for name in ("stock", "ours")]
    for what in ("replays", "task updates", "eager projections", "metadata builds", "eager launches"):
        ranges = (sorted({cost.get(what, 0) for cost in costs}) for costs in counted)
        stock, ours = (" or ".join(map(str, values)) for values in ranges)
        assert f"| {what} | {stock} | {ours} |" in DOCS.read_text()


def test_nz_layers_are_called_whole_and_inexact_lengths_are_not_used(engine):
    run = engine("nz")
    (report,) = run["ranks"]
    assert (report["plain_weights"], report["backend"], report["reader"]) == (False, "acl", "AscendGatherReader")
    assert re.search("steps down to acl, because .* NZ-format layers", run["log"])
    assert any(step["host_contexts"] != [row["context"] for row in step["rows"]] for step in report["steps"])
    assert_drafts_match_the_reference(run)


def test_what_the_round_does_not_serve_on_ascend_is_left_to_stock(engine):
    assert engine("ours")["ranks"][0]["refusals"] == {
        "norm bias": "norms with a bias",
        "vocabulary": "a vocabulary that is not split by tensor parallelism",
        "VWN head": "this draft architecture",
        "reader for heads first": None,
    }


def test_int8_with_no_graphs(engine):
    run = engine("int8")
    assert run["ranks"][0]["buckets"] == [] and "because of enforce_eager" in run["log"]
    assert all(cost["int8 matmuls"] > 5 * K for cost in steady_costs(run))
    assert_drafts_match_the_reference(run, tie=0.15)  # scores have a spread of 1


@pytest.mark.skipif(not HAS_TWO_RANKS, reason="needs two NPUs")
def test_a_sharded_draft_steps_down_from_ge_and_its_ranks_agree(engine):
    run = engine("sharded")
    assert re.search("steps down to acl, because the draft is sharded", run["log"])
    assert [(report["backend"], report["buckets"]) for report in run["ranks"]] == [("acl", [1, 4])] * 2
    assert [row["drafts"] for row in rows(run, 0)] == [row["drafts"] for row in rows(run, 1)]
    assert_drafts_match_the_reference(run)


@pytest.mark.skipif(not HAS_NPU, reason="needs an NPU")
@pytest.mark.parametrize("mode", ["ge", "npugraph_ex"])
def test_torchair_beside_the_targets_compiler(engine, mode):
    assert (engine(mode)["ranks"][0]["backend"], engine(mode)["ranks"][0]["buckets"]) == ("torchair", [1, 4])
    assert_drafts_match_the_reference(engine(mode))


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_configures_its_set_up(engine, example):
    found = engine(example)
    assert found["speculator"] == SPECULATOR
    assert tuple(found[name] for name in ("k", "ranks", "max_model_len", "graphs", "sampling")) == EXAMPLES[example]
