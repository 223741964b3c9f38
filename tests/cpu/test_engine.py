"""Our drafts on vLLM's CPU backend, against the reference and stock's. `strict` turns any step down into a failure."""

from functools import cache

import pytest
import torch

from graph_proposer.round.operators.cpu import PackedLinear
from tests.cpu.engines import NO_GRAPHS, assert_our_round_drafted, engine, run_engine
from tests.engine import models
from tests.engine.block_drafts import DRAFTS, assert_drafts_as, poison_the_cache_and_steer_acceptance
from tests.engine.families import FAMILIES
from tests.engine.harness import K, assert_replayed, assert_same_drafts, run_workload
from tests.engine.heads import HEADS
from tests.engine.live import text
from tests.engine.preemption import was_preempted
from tests.support.blocks import in_speculators_format
from tests.support.inside import attentions_of, dispatcher_of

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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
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


def test_a_draft_that_samples_has_no_copy_of_its_output_layer(pair, monkeypatch):
    packed = []
    repack = PackedLinear.repack
    monkeypatch.setattr(PackedLinear, "repack", lambda layer: packed.append(layer._dense.weight) or repack(layer))
    with engine(*pair, "graph_eagle3", speculative={"draft_sample_method": "probabilistic"}, **NO_GRAPHS) as llm:
        output_layer = in_worker(llm, lambda speculator: speculator.model.lm_head.weight)
        run = run_workload(llm, CROWD)
    assert packed and output_layer.data_ptr() not in [weight.data_ptr() for weight in packed]
    run.assert_matches_reference(HEAD)


def test_with_amx_the_linear_layers_stay_vllms(pair, monkeypatch):
    capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with engine(*pair, "graph_eagle3", dtype="bfloat16", **NO_GRAPHS) as llm:
        assert callable(in_worker(llm, dispatcher_of).round.head.weights.layers[0].o_proj)
        run = run_workload(llm)
    assert_our_round_drafted(run)
    run.assert_matches_reference(HEAD, tie=0.3)


def test_a_layout_that_we_would_misread_goes_to_stock(pair, stock, monkeypatch):
    from graph_proposer.engine.platforms import cpu_cache
    from graph_proposer.round.attention.cpu import CpuReader

    monkeypatch.setattr(cpu_cache, "reader_for_isa", lambda _, cache: CpuReader(*cache.transpose(1, 2).chunk(2, -1)))
    run = run_engine(*pair, "graph_eagle3", {"strict": False}, **SMALL_CACHE)
    assert run.report["handed_over"] == "this KV cache layout"
    assert run.drafts() == stock[0].drafts()


def test_only_the_draft_keeps_its_matrices_and_it_does_so_through_an_update(pair):
    with engine(*pair, "graph_eagle3", **NO_GRAPHS) as llm:
        runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
        ours, targets = (model.model.layers[0].mlp.down_proj for model in (runner.speculator.model, runner.model))
        ours.quant_method.process_weights_after_loading(ours)
        assert ours.weight.equal(HEAD.tensors["midlayer.mlp.down_proj.weight"])
        assert targets.weight.numel() == 0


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
