"""Targets and engine settings that change what the speculator is given."""

import asyncio

import pytest
import torch

from tests.engine import families, models
from tests.engine.conftest import HEADS
from tests.engine.harness import K, Run, assert_same_drafts, engine, run_workload, workload
from tests.engine.wiring import assert_served, run_strictly, save_random, strict_engine
from tests.support.inside import attentions_of, hand_over_of

pytestmark = pytest.mark.slow

MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def test_a_mixture_of_experts(folders, tmp_path):
    save_random("qwen3_moe", tmp_path, **MOE)
    run_strictly(str(tmp_path), folders["none"]).assert_matches_reference(HEADS["none"])


def test_an_idle_data_parallel_rank_holds_nobody_up(tmp_path):
    """The target's experts tie the ranks together. A head of two layers also runs stock's prefill, on one rank."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams

    save_random("qwen3_moe", tmp_path / "target", **MOE)
    target, head = str(tmp_path / "target"), models.save(families.eagle3().draft, tmp_path / "head")
    requests = workload()[0][1:4]
    with engine(target, head, "eagle3") as llm:
        stock = run_workload(llm, [requests, requests])
        settings = {name: getattr(llm.model_config, name) for name in ("dtype", "max_model_len", "skip_tokenizer_init")}
    options = {"backend": "replay", "strict": True, "buckets": [4]}
    arguments = AsyncEngineArgs(
        target,
        data_parallel_size=2,
        speculative_config={"method": "graph_eagle3", "model": head, "num_speculative_tokens": K}
        | {"speculator_options": options},
        worker_extension_cls="tests.engine.recorder.Recorder",
        max_num_seqs=4,
        max_num_batched_tokens=40,
        kv_cache_memory_bytes=8 << 20,
        **settings,
    )

    async def serve():
        llm, texts = AsyncLLMEngine.from_engine_args(arguments), {}

        async def answer(index, rank):
            prompt, count = requests[index % 3]
            sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            outputs = llm.generate({"prompt_token_ids": prompt}, sampling, str(index), data_parallel_rank=rank)
            texts[str(index)] = [*prompt, *[output async for output in outputs][-1].outputs[0].token_ids]

        try:
            await llm.collective_rpc("start_recording")
            for index in range(2):  # the other rank is idle
                await answer(index, index)
            await asyncio.gather(*(answer(index, index % 2) for index in range(2, 6)))  # one prefills, one decodes
            await llm.collective_rpc("save_recording", args=(str(tmp_path),))
        finally:
            llm.shutdown()
        return texts

    texts = asyncio.run(asyncio.wait_for(serve(), 300))
    ranks = [torch.load(path, weights_only=False) for path in tmp_path.glob("*.recording")]
    assert len(ranks) == 2 and all(rank["idle_steps"] for rank in ranks)
    assert_served(Run(texts, ranks, 0))
    assert_same_drafts(Run(texts, [ranks[0] | {"proposals": ranks[0]["proposals"] + ranks[1]["proposals"]}], 0), stock)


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
