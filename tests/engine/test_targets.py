"""Targets and engine settings that change what the speculator is given."""

import pytest

from tests.engine import families
from tests.engine.harness import engine, run_workload
from tests.engine.heads import HEADS
from tests.engine.wiring import assert_served, run_strictly, save_random, strict_engine
from tests.support.inside import attentions_of, hand_over_of

pytestmark = pytest.mark.slow

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def test_a_mixture_of_experts(folders, tmp_path):
    save_random("qwen3_moe", tmp_path, **MOE)
    run_strictly(str(tmp_path), folders["none"]).assert_matches_reference(HEADS["none"])


def reason(worker):
    speculator = worker.model_runner.speculator
    return hand_over_of(speculator) if speculator else "no speculator"


def test_pipeline_parallelism_goes_to_stock(folders):
    from vllm import SamplingParams

    with engine(folders["target"], folders["all"], pipeline_parallel_size=2, disable_log_stats=False) as llm:
        assert llm.collective_rpc(reason) == ["no speculator", "pipeline parallelism"]
        llm.generate({"prompt_token_ids": [1] * 20}, SamplingParams(temperature=0, max_tokens=13), use_tqdm=False)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"] == counts["vllm:spec_decode_num_draft_tokens"] > 0


@pytest.mark.parametrize("name", ["EAGLE", "EAGLE-3, two layers"])
def test_kernel_blocks_that_are_smaller_than_the_schedulers(name, tmp_path, monkeypatch):
    from graph_proposer.host.attention import SdpaBackend

    pair = families.FAMILIES[name]()
    saved = pair.save(tmp_path)
    with strict_engine(*saved, pair.method, block_size=32) as llm:
        stock = run_workload(llm)
    monkeypatch.setattr(SdpaBackend, "get_supported_kernel_block_sizes", staticmethod(lambda kv_cache_spec=None: [16]))
    with strict_engine(*saved, f"graph_{pair.method}", block_size=32) as llm:
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        assert runner.block_tables.block_sizes == [32] and attentions_of(runner.speculator)[0].kv_cache.shape[2] == 16
        run = assert_served(run_workload(llm))
    assert run.drafts() == stock.drafts() and run.cached_tokens
