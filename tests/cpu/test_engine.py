"""Our drafts on vLLM's CPU backend, against the reference and stock's. `strict` turns any step down into a failure."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

from graph_proposer.reasons import HandOver
from graph_proposer.round.operators.cpu import PackedLinear
from tests.cpu.engines import NO_GRAPHS, assert_our_round_drafted, engine, run_engine
from tests.engine import models
from tests.engine.block_drafts import DRAFTS, assert_drafts_as, poison_the_cache_and_steer_acceptance
from tests.engine.families import FAMILIES
from tests.engine.harness import K, assert_replayed, assert_same_drafts, run_workload
from tests.engine.heads import HEADS
from tests.engine.live import text
from tests.engine.preemption import was_preempted
from tests.engine.training import nudged
from tests.support.blocks import in_speculators_format
from tests.support.inside import attentions_of, dispatcher_of
from tests.support.lookup import num_verified

HEAD = HEADS["some"]
# Five blocks hold any one request, and not three long ones.
SMALL_CACHE = {"num_gpu_blocks_override": 6, "scheduler_reserve_full_isl": False}
CROWD = [[(text(25 + seed, seed), 30) for seed in range(5)]]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return models.save(models.target(), root / "target"), models.save(HEAD, root / "head")


@pytest.fixture(scope="module")
def stock(pair):
    with engine(*pair, "eagle3", **SMALL_CACHE) as llm:
        return run_workload(llm), run_workload(llm, CROWD)


def in_worker(llm, function):
    return llm.collective_rpc(lambda worker: function(worker.model_runner.speculator))[0]


def clear_the_cache(worker):
    """The target's attention does not survive NaN in unwritten slots on this backend."""
    for layer in worker.model_runner.kv_caches:
        layer.zero_()


def test_graphs_draft_as_the_reference_and_stock_do_whatever_the_scheduler_does(pair, stock):
    with engine(*pair, "graph_eagle3", {"buckets": [6]}, **SMALL_CACHE) as llm:
        assert in_worker(llm, dispatcher_of).buckets == [6], "the graph must be ready before the first request"
        in_worker(llm, attentions_of)[0].kv_cache.fill_(torch.nan)
        mixed, crowded = run_workload(llm), run_workload(llm, CROWD)
    assert set(mixed.accepted_counts()) == set(range(K + 1))
    assert "chunked_prefill" in mixed.report["fallbacks"]
    assert mixed.cached_tokens > 0
    assert was_preempted(crowded)
    for ours, stocks in zip((mixed, crowded), stock, strict=True):
        ours.assert_matches_reference(HEAD)
        assert ours.drafts() == stocks.drafts()
        assert_replayed(ours)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_first_steps_pass_their_check_against_stock(pair, dtype, monkeypatch):
    monkeypatch.setattr("tests.engine.recorder.forbid_host_sync", torch.inference_mode)
    with engine(*pair, "graph_eagle3", dtype=dtype, first_checks=True, **NO_GRAPHS) as llm:
        assert_our_round_drafted(run_workload(llm, CROWD))
        live_check = in_worker(llm, lambda speculator: speculator.proposer.setup.live_check)
        assert live_check.series is None and not live_check.has_doubted


def test_int8_stays_near_the_reference(pair):
    run = run_engine(*pair, "graph_eagle3", {"quantization": "int8"}, **NO_GRAPHS)
    assert_our_round_drafted(run)
    run.assert_matches_reference(HEAD, tie=0.3)


def test_lookup_and_a_shortlist(pair, tmp_path):
    listed = range(0, models.VOCAB, 2)
    (tmp_path / "ids.txt").write_text("\n".join(map(str, listed)))
    options = {"shortlist": str(tmp_path / "ids.txt"), "lookup": True}
    with engine(*pair, "graph_eagle3", options, **NO_GRAPHS) as llm:
        first = run_workload(llm, [[(text(5), 20)]])
        (answer,) = first.texts.values()
        again = run_workload(llm, [[(answer + answer[4:10], 12)]])
    assert {token for drafts in first.drafts().values() for token in drafts} <= set(listed)
    assert again.accepted_counts()[:2] == [K, K]
    assert_our_round_drafted(first)


def test_the_target_verifies_only_the_drafts_that_a_match_vouches_for(pair, stock):
    k, options = 11, {"lookup": 2, "head_steps": 1}
    answers = [[(text[:45] + text[26:28], 25) for text in stock[1].texts.values()]]  # each starts to repeat itself
    settings = {"speculative": {"num_speculative_tokens": k}, "max_num_batched_tokens": 96}
    with engine(*pair, "graph_eagle3", options, **settings, **NO_GRAPHS) as llm:
        first, again = run_workload(llm, CROWD), run_workload(llm, answers)
    assert sorted(first.texts.values()) == sorted(stock[1].texts.values())

    seen = set()
    for run in (first, again):
        for request, whole in run.texts.items():
            rounds = [each for each in run.report["proposals"] if each.request_id.split("-")[0] == request]
            for made, judged in pairwise(rounds[:-1]):  # the scheduler shortens a request's last drafts by itself
                so_far = whole[: judged.start + 1]
                if made.drafts and len(so_far) + k < len(whole):
                    verified = len(judged.states) + judged.num_rejected - 1
                    assert verified == num_verified(so_far, made.drafts[:1], k, shortest=2)
                    seen.add(verified)
    assert {1, k} < seen


@pytest.mark.parametrize(("is_hybrid", "in_lockstep"), [(True, False), (False, True)], ids=["hybrid", "lockstep"])
def test_every_draft_is_verified_where_lengths_must_be_equal(pair, is_hybrid, in_lockstep, monkeypatch):
    """Only our platform is told of the case. The trimmed build runs no hybrid target, and lockstep needs torchrun."""
    from graph_proposer.engine.platforms.cpu import CpuPlatform

    capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    initialize = CpuPlatform.__init__

    def told_of_the_case(platform, speculator, settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
            patch.setattr("vllm.config.ModelConfig.is_hybrid", is_hybrid)
            initialize(platform, speculator, replace(settings, drafts_in_lockstep=in_lockstep))
        platform.settings = settings

    monkeypatch.setattr(CpuPlatform, "__init__", told_of_the_case)
    with engine(*pair, "graph_eagle3", {"lookup": 2, "head_steps": 1}, dtype="bfloat16", **NO_GRAPHS) as llm:
        _, *rounds = run_workload(llm, [[(text(5), 20)]]).report["proposals"]
    # The scheduler shortens a request's last drafts by itself.
    assert {len(each.states) + each.num_rejected - 1 for each in rounds[:-K]} == {K}


def test_a_draft_that_samples_has_no_copy_of_its_output_layer(pair, monkeypatch):
    packed = []
    repack = PackedLinear.repack
    monkeypatch.setattr(PackedLinear, "repack", lambda layer: packed.append(layer._dense.weight) or repack(layer))
    with engine(*pair, "graph_eagle3", speculative={"draft_sample_method": "probabilistic"}, **NO_GRAPHS) as llm:
        output_layer = in_worker(llm, lambda speculator: speculator.model.lm_head.weight)
        run = run_workload(llm, CROWD)
    assert packed and output_layer.data_ptr() not in [weight.data_ptr() for weight in packed]
    run.assert_matches_reference(HEAD)


@pytest.mark.parametrize("settings", [NO_GRAPHS, pytest.param({}, marks=pytest.mark.soak)], ids=["eager", "graphs"])
def test_with_amx_the_linear_layers_stay_vllms(pair, settings, monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with engine(*pair, "graph_eagle3", dtype="bfloat16", **settings) as llm:
        assert callable(in_worker(llm, dispatcher_of).round.head.weights.layers[0].o_proj)
        run = run_workload(llm)
    assert_our_round_drafted(run)
    assert bool(run.report["buckets"]) == (settings != NO_GRAPHS)
    run.assert_matches_reference(HEAD, tie=0.3)


def misread_the_cache(monkeypatch):
    from graph_proposer.round.attention.cpu import CpuReader

    def misreading(isa, cache):
        return CpuReader(*cache.transpose(1, 2).chunk(2, -1))

    monkeypatch.setattr("graph_proposer.engine.platforms.cpu_cache.reader_for_isa", misreading)
    return "this KV cache layout"


def lack_a_compiler(monkeypatch):
    monkeypatch.setattr("graph_proposer.engine.platforms.cpu.cpu_kernels", Mock(side_effect=RuntimeError("no g++")))
    return HandOver.NO_CPU_KERNELS.label


def fail_to_compile_a_graph(monkeypatch):
    monkeypatch.setattr("graph_proposer.capture.inductor.InductorBackend.capture", Mock(side_effect=RuntimeError))
    return "graph"


@pytest.mark.parametrize("fault", [misread_the_cache, lack_a_compiler, fail_to_compile_a_graph])
def test_after_a_fault_stock_drafts_and_each_layer_is_kept_once(pair, stock, fault, monkeypatch):
    reason = fault(monkeypatch)
    with engine(*pair, "graph_eagle3", {"strict": False}, **SMALL_CACHE) as llm:
        run = run_workload(llm)
        assert in_worker(llm, lambda speculator: speculator.model.model.layers[0].mlp.down_proj.weight).numel() == 0
    assert run.report["handed_over"] == reason
    assert run.drafts() == stock[0].drafts()


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_an_update_of_the_draft_reaches_our_round_and_stocks_packed_layers(pair, is_compiled, tmp_path, monkeypatch):
    settings = {"compilation_config": {}} if is_compiled else NO_GRAPHS
    monkeypatch.setattr("tests.engine.recorder.forbid_host_sync", torch.inference_mode)
    head = HEADS["none"]  # which has an output layer of its own
    matrices = {name: x for name, x in nudged(head, seed=1).tensors.items() if x.dim() == 2}
    with engine(pair[0], models.save(head, tmp_path), "graph_eagle3", first_checks=True, **settings) as llm:
        runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
        assert runner.model.model.layers[0].mlp.down_proj.weight.numel() == 0, "only the draft keeps its matrices"
        runner.speculator.model.load_weights((head.tensors | matrices).items())
        run = run_workload(llm, CROWD)  # whose first steps stock drafts, to check ours
        runner.speculator.platform.note_who_drafts(is_our_round=False)  # a late hand-over must not end such updates
        assert runner.speculator.model.model.layers[0].mlp.down_proj.weight.numel() > 0
    assert_our_round_drafted(run)
    run.assert_matches_reference(head._replace(tensors=head.tensors | matrices))


@pytest.fixture(scope="module")
def run_family(tmp_path_factory):
    @cache
    def saved(family):
        pair = FAMILIES[family]()
        return *pair.save(tmp_path_factory.mktemp("family")), pair.method

    def run(family, prefix="graph_", **settings):
        target, draft, method = saved(family)
        return run_engine(target, draft, prefix + method, **settings)

    return run


IN_CI = ["EAGLE-3, sliding window", "EAGLE", "MTP, GLM-4 MoE", "draft model, Qwen3"]
# The backend has no attention for Qwen2's heads of 16 elements, and Qwen3.5's class needs torchvision.
IN_SOAK = [name for name in FAMILIES if name not in IN_CI and "Qwen2" not in name and "Qwen3.5" not in name]


@pytest.mark.parametrize("family", [*IN_CI, *(pytest.param(name, marks=pytest.mark.soak) for name in IN_SOAK)])
def test_each_family_drafts_as_stock_does(run_family, family):
    ours, stocks = run_family(family, **NO_GRAPHS), run_family(family, prefix="")
    assert len(set(stocks.accepted_counts())) >= 3, "too few kinds of rejection to be a test"
    assert ours.drafts() == stocks.drafts()
    assert_our_round_drafted(ours)


@pytest.mark.parametrize("name", ["dflash, speculators", "dspark"])
def test_block_drafts_draft_as_the_reference_does(pair, name, tmp_path):
    draft = DRAFTS[name]
    folder = models.save(in_speculators_format(draft) if "speculators" in name else draft, tmp_path)
    with engine(pair[0], folder, f"graph_{name.partition(',')[0]}", **NO_GRAPHS) as llm:
        llm.collective_rpc(poison_the_cache_and_steer_acceptance)
        llm.collective_rpc(clear_the_cache)
        run = run_workload(llm)
    assert_drafts_as(run, draft)
    assert_our_round_drafted(run)


@pytest.mark.soak
def test_two_ranks_draft_in_graphs_as_one_does(pair, stock):
    run = run_engine(*pair, "graph_eagle3", {"buckets": [6]}, tensor_parallel_size=2, **SMALL_CACHE)
    assert run.drafts(0) == run.drafts(1)
    assert_same_drafts(run, stock[0])
    assert_replayed(run)


@pytest.mark.soak
def test_two_ranks_start_and_draft_under_a_hand_over(pair, stock):
    """vLLM never asks stock to capture on this backend, and stock's capture fails there with several ranks."""
    run = run_engine(*pair, "graph_eagle3", {"strict": False}, tensor_parallel_size=2, enable_lora=True, **SMALL_CACHE)
    assert run.report["handed_over"] == "LoRA"
    assert_same_drafts(run, stock[0])
