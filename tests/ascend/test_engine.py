"""The speculator inside vllm-ascend's real engine, worker and model runner, from loading to the last decode."""

import re
from pathlib import Path

import pytest
import torch

from tests.ascend import report as first_report
from tests.ascend.support import kernels, models
from tests.ascend.support.engine import MAX_MODEL_LEN, K, run_engines, workload
from tests.ascend.support.no_device import HAS_NPU
from tests.ascend.support.rigs import needs_stand_in
from tests.ascend.support.runs import NUM_DEVICES, assert_drafts_match_the_reference, rows
from tests.support.heads import TINY
from tests.support.patches import OF_ASCEND

DOCS = Path(__file__).parents[2] / "docs" / "performance.md"
SAMPLED, GREEDY = {"temperature": 0.8, "top_p": 0.95}, {"temperature": 0}

EXAMPLES = {  # the target's architecture, ranks, sampling, (k, max_model_len, graphs)
    "serve-qwen3-32b.sh": ("Qwen3ForCausalLM", 4, GREEDY, (4, 4096, "FULL_DECODE_ONLY")),
    "serve-llama-3.1-8b.sh": ("LlamaForCausalLM", 1, GREEDY, (5, 32_768, "FULL_DECODE_ONLY")),
    "offline-qwen3-30b-a3b.py": ("Qwen3MoeForCausalLM", 4, SAMPLED, (3, 40_960, "FULL_DECODE_ONLY")),
    "offline-qwen3-30b-a3b.py --enforce-eager": ("Qwen3MoeForCausalLM", 4, SAMPLED, (3, 40_960, "NONE")),
}
EXAMPLES = {example: expected for example, expected in EXAMPLES.items() if expected[1] <= NUM_DEVICES}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    target, head = models.save(models.target(), folder / "target"), models.save(models.head(), folder / "head")

    def job(method="graph_eagle3", options=None, **settings):
        speculative = {"method": method, "model": head, "num_speculative_tokens": K}
        return {"model": target, "speculative_config": speculative | (options or {})} | settings

    def with_k(k, method="graph_eagle3", **settings):
        return job(method, {"num_speculative_tokens": k}, **settings)

    few = [(prompt[:20], 9) for prompt, _ in workload()]
    timed = (1, 2), 8, 8
    jobs = {
        "ours": job(kernel_config={"enable_jit_warmup": True}, timed=timed),  # the warm-up proposes before graphs
        "stock": job("eagle3", timed=timed, then="patches_that_hold"),
        "nz": job(
            options={"speculator_options": {"backend": "torchair", "window": MAX_MODEL_LEN}},
            additional_config={"weight_nz_mode": 2},
            first="stop_syncing_lengths",
        ),
        "int8": job(options={"speculator_options": {"quantization": "int8"}}, enforce_eager=True),
        "k of 16": with_k(16),
    }
    if not HAS_NPU:
        long = models.save(models.target_like("Qwen3ForCausalLM"), folder / "long")
        jobs["faults"] = job(planted=["wrong_tail_kernel", "wrong_split_in_tnd"], model=long, max_model_len=1100)
        jobs["faults"]["speculative_config"]["speculator_options"] = {"backend": "acl"}
        jobs["faults"]["then"] = "with_no_backend_named"
        jobs["fa3"] = job(planted=["qwen3_on_fa3"])
        jobs["upper bounds"] = job(first="stop_syncing_lengths", requests=few, enforce_eager=True)
        for k in (1, 5):
            jobs |= {f"ours {k}": with_k(k, requests=few), f"stock {k}": with_k(k, "eagle3", requests=few)}
        jobs["ours 1"]["then"] = "without_torchair_or_triton"
    if HAS_NPU:  # each needs CANN to run at all
        for mode in ("ge", "npugraph_ex"):
            jobs[mode] = job(options={"speculator_options": {"backend": "torchair", "torchair_mode": mode}})
    # What an example leaves to vLLM's defaults is set small.
    small = {"dtype": "auto", "max_model_len": None, "max_num_seqs": 2, "kv_cache_memory_bytes": 256 << 20}
    small["requests"] = [(prompt[:20], 5) for prompt, _ in workload()[:2]]
    for index, (example, (architecture, *_)) in enumerate(EXAMPLES.items()):
        model = models.save(models.target_like(architecture), folder / f"example-{index}")
        jobs[example] = small | {"example": example, "model": model, "head": head}
        if example.startswith("offline") and not HAS_NPU:  # four ranks are slow on a CPU, and another example has them
            jobs[example]["overrides"] = {"tensor_parallel_size": 1}
    return run_engines(jobs, folder)


def steady_costs(run):
    return [step["costs"] for step in run["ranks"][0]["steps"] if step["steady"]]


def test_vllm_ascend_builds_loads_and_captures_ours(engine):
    (report,) = engine("ours")["ranks"]
    assert report["classes"] == ["NPUModelRunner", "GraphAscendEagleSpeculator", "AscendBlockTables"]
    assert {step["batch_class"] for step in report["steps"]} == {"AscendInputBatch"}
    assert (report["handed_over"], report["backend"], report["buckets"]) == (None, "acl", [1, 4])
    assert report["on_runners_stream"] == [True, True] and report["stock_graphs"] == 0


def test_each_patch_of_vllm_ascend_has_something_to_patch(engine):
    assert engine("stock")["then"] == [patch.name for patch in OF_ASCEND] != []


@pytest.mark.parametrize("name", ["ours", "nz", "int8", *EXAMPLES])
def test_the_self_check_passes_on_ascends_kernels(engine, name):
    run = engine(name)
    assert run["self_check"] == ("stepped_down" if name == "nz" else "passed")  # from torchair, for the alert to see
    assert all(report["operators"].startswith("Fused") for report in run["ranks"])


def test_the_cache_alternates_keys_and_values_and_fused_attention_reads_it(engine):
    (report,) = engine("ours")["ranks"]
    (_, *block), strides = report["cache"]
    print(f"cache {report['cache']}, attention {report['attn_architecture']}")
    assert block == [128, 2, 128] and strides[0] == 2 * 128 * 2 * 128
    assert report["reader"] == {"FA3": "Fa3Reader", "CANN_FLASH_ATTN": "FlashAttnReader"}.get(
        report["attn_architecture"], "TndReader"
    )


def test_drafts_match_the_reference_through_chunked_prefill_padding_and_rejections(engine):
    run = engine("ours")
    assert_drafts_match_the_reference(run)
    (report,) = run["ranks"]
    assert {"chunked_prefill", "mixed_batch"} <= report["fallbacks"]
    assert any(step["padded"] for step in report["steps"])
    assert {0, K} < {row["rejected"] for step in report["steps"] if step["steady"] for row in step["rows"]}


def test_the_hosts_lengths_equal_the_devices_after_rejections(engine):
    (report,) = engine("ours")["ranks"]
    if report["reader"] != "TndReader":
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
        assert cost.keys() - {"task updates"} == {"replays", "eager cache writes", "eager launches", "launches"}
        assert (cost["replays"], cost["eager cache writes"]) == (1, 1)


def worst(run, what):
    return max(cost.get(what, 0) for cost in steady_costs(run))


def best(run, what):
    return min(cost.get(what, 0) for cost in steady_costs(run))


@needs_stand_in
@pytest.mark.parametrize("k", [1, 3, 5])
def test_a_round_keeps_to_its_budget_of_launches_and_the_docs_give_both_counts(engine, k):
    ours, stock = (engine(name if k == K else f"{name} {k}") for name in ("ours", "stock"))
    assert worst(ours, "launches") <= 20 * k + 20 and worst(ours, "launches") < best(stock, "launches")
    cells = (f"{pick(run, 'launches')} ({pick(run, 'eager launches')})" for run, pick in ((stock, best), (ours, worst)))
    assert f"| launches at k={k} | {' | '.join(cells)} |" in DOCS.read_text()


@needs_stand_in
def test_the_docs_give_the_hosts_work_for_both(engine):
    for what in ("replays", "task updates", "eager projections", "metadata builds"):
        assert f"| {what} | {best(engine('stock'), what)} | {worst(engine('ours'), what)} |" in DOCS.read_text()


@needs_stand_in
def test_beside_fa3_the_draft_reads_in_place_by_the_devices_lengths(engine):
    run = engine("fa3")
    (report,) = run["ranks"]
    assert (report["attn_architecture"], report["reader"], report["buckets"]) == ("FA3", "Fa3Reader", [1, 4])
    assert any(step["host_contexts"] != [row["context"] for row in step["rows"]] for step in report["steps"])
    assert worst(run, "task updates") == 0 and worst(run, "launches") <= 20 * K + 20
    assert run["self_check"] == "passed"
    assert_drafts_match_the_reference(run)


@needs_stand_in
def test_the_self_check_steps_down_from_a_wrong_kernel_and_from_a_wrong_split(engine):
    run = engine("faults")
    (report,) = run["ranks"]
    assert (report["operators"], report["reader"], report["buckets"]) == ("AscendOperators", "BsndReader", [1, 4])
    assert run["self_check"] == "stepped_down" and "steps down to torch_npu's operators" in run["log"]
    assert_drafts_match_the_reference(run)


@needs_stand_in
def test_without_our_kernels_stock_launches_less_and_so_drafts_unless_a_backend_is_named(engine):
    run = engine("faults")
    ours, stock = best(run, "launches"), worst(engine("stock"), "launches")
    assert ours > stock and f"{ours} launches at k=3 where stock has at most {stock}." in DOCS.read_text()
    metrics = run["then"]["metrics"]
    assert metrics["graph_proposer_backend"]["stock: kernels"] == metrics["graph_proposer_self_check"]["failed"] == 1
    assert run["then"]["stock_graphs"] and re.search("steps down to stock, because .* slower than stock's", run["log"])


@needs_stand_in
def test_a_torchair_that_cannot_start_and_a_missing_triton_are_step_downs(engine):
    run = engine("ours 1")
    metrics, operators = run["then"]["torchair"]
    assert "steps down to acl, because torchair cannot start (RuntimeError: planted)" in run["log"]
    assert metrics["graph_proposer_backend"]["acl: graph"] == metrics["graph_proposer_self_check"]["stepped_down"] == 1
    assert operators == "FusedOperators" and re.search("strict is set .* need triton-ascend", run["then"]["Triton"])


@needs_stand_in
def test_where_only_gathering_is_left_stock_drafts(engine):
    run = engine("upper bounds")
    assert run["ranks"][0]["handed_over"] == "this KV cache layout"
    assert "in place: attention cannot take host lengths that are only upper bounds" in run["log"]


@needs_stand_in
def test_attention_has_one_workspace_and_vllm_counts_it_before_it_sizes_the_cache(engine):
    (report,) = engine("ours")["ranks"]
    needed = kernels.workspace_bytes(TINY["num_attention_heads"], models.SHAPE["head_dim"])
    assert report["workspaces"] == [(needed, True)]
    assert report["peak_bytes"] == 2 * needed  # what torch_npu allocates when a capture asks for the size


def test_memory_is_reserved_for_gathering_only_under_a_window(engine):
    assert engine("int8")["ranks"][0]["peak_bytes"] == 0
    assert engine("nz")["ranks"][0]["peak_bytes"] > engine("ours")["ranks"][0]["peak_bytes"]


@needs_stand_in
@pytest.mark.parametrize("name", ["ours", "serve-qwen3-32b.sh"])
def test_no_triton_kernel_of_ours_compiles_during_a_request(engine, name):
    for report in engine(name)["ranks"]:
        assert {"unpack", "rotate", "attend"} <= report["compiled_at_start_up"]
        assert not report["compiled_in_requests"]


def test_the_report_has_both_timings_and_nothing_private(engine, tmp_path):
    results = tmp_path / "results.xml"
    results.write_text(
        '<testsuites><testsuite hostname="private-host"><testcase classname="a.test_b" name="test_good"/>'
        '<testcase classname="a.test_b" name="test_bad"><failure message="/private/path"/></testcase>'
        "</testsuite></testsuites>"
    )
    runs = {"stock": engine("stock"), "ours": engine("ours")}
    text = first_report.render(results, runs)
    assert "1 passed, 1 failed" in text and "test_b::test_bad" in text and "FusedOperators" in text
    assert len(re.findall(r"^\| [12]( \| [\d.]+){5}x \|$", text, re.MULTILINE)) == 2
    assert "private" not in text and str(tmp_path.parent) not in text
    assert "ours did not finish" in first_report.render(tmp_path / "absent.xml", runs | {"ours": None})


def test_nz_layers_are_called_whole_and_a_window_is_gathered_where_lengths_are_inexact(engine):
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
        "output layer over data ranks": "fine-grained tensor parallelism",
        "MLP over data ranks": "fine-grained tensor parallelism",
        "pool": None,
        "layer-wise pool": None,
        "VWN head": "this draft architecture",
        "all-to-all from 9 tokens": [9],
        "reader for heads first": None,
    }


def test_int8_with_no_graphs(engine):
    run = engine("int8")
    assert run["ranks"][0]["buckets"] == [] and "because of enforce_eager" in run["log"]
    assert all(cost["int8 matmuls"] > 5 * K for cost in steady_costs(run))
    assert_drafts_match_the_reference(run, tie=0.15)  # scores have a spread of 1


def test_a_k_past_the_limit_is_refused_before_any_weights_load(engine):
    log = engine("k of 16", fails=True)["log"]
    assert "num_speculative_tokens is 16, and the limit on Ascend is 15." in log
    assert "Loading weights" not in log and "Loading weights" in engine("ours")["log"]


@pytest.mark.skipif(not HAS_NPU, reason="needs an NPU")
@pytest.mark.parametrize("mode", ["ge", "npugraph_ex"])
def test_torchair_beside_the_targets_compiler(engine, mode):
    assert (engine(mode)["ranks"][0]["backend"], engine(mode)["ranks"][0]["buckets"]) == ("torchair", [1, 4])
    assert_drafts_match_the_reference(engine(mode))


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_documented_set_up_drafts_on_a_tiny_model_of_its_architecture(engine, example):
    run, (architecture, ranks, sampling, settings) = engine(example), EXAMPLES[example]
    assert (run["ranks_asked_for"], run["sampling"]) == (ranks, sampling)
    assert len(run["ranks"]) == (1 if example.startswith("offline") and not HAS_NPU else ranks)
    for rank, report in enumerate(run["ranks"]):
        assert (report["target_architecture"], report["settings"]) == (architecture, settings)
        assert (report["handed_over"], report["backend"]) == (None, "eager" if "NONE" in settings else "acl")
        assert report["buckets"] == ([] if "NONE" in settings else [1, 2])
        for row, first_ranks in zip(rows(run, rank), rows(run), strict=True):
            assert row["drafts"] == first_ranks["drafts"] and torch.equal(row["states"], first_ranks["states"])
        assert ("the draft is sharded" in str(report["why_not_torchair"])) == (len(run["ranks"]) > 1)
    assert_drafts_match_the_reference(run, dtype=torch.bfloat16, least=4)
