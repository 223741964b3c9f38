"""The host platform itself, against transformers and against the Triton kernels that it replaces."""

import asyncio
import json
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from unittest.mock import patch

import psutil
import pytest
import torch
from safetensors.torch import save_file

from graph_proposer.capture.replay import ReplayBackend
from tests.engine import harness, models
from tests.engine.adaptive import ADAPTIVE
from tests.engine.long_lookups import request

pytestmark = pytest.mark.slow

VOCAB = 96
SHAPE = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}  # fmt: skip
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 8},
    "glm4_moe": {"n_routed_experts": 8, "n_group": 2, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5},
}
SMALL = {
    "skip_tokenizer_init": True, "dtype": "float32", "max_model_len": 64, "max_num_seqs": 4,
    "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20,
}  # fmt: skip
PROMPT = list(range(20))


@contextmanager
def engine(folder, **settings):
    from vllm import LLM

    llm = LLM(str(folder), **SMALL | {"enforce_eager": True} | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def save_model(kind, folder, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | settings)).eval()
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def replay_experts(worker):
    """An MoE layer's answer to new input, from a graph and from a plain call."""
    from vllm.forward_context import set_forward_context

    layer, x = worker.model_runner.model.model.layers[0].mlp, torch.zeros(5, SHAPE["hidden_size"])
    with torch.inference_mode():
        with set_forward_context(None, worker.vllm_config):
            replay = ReplayBackend().capture(lambda x, lengths: (layer(x),), x, None)
            expected = layer(x.normal_())
        return replay(None)[0].tolist(), expected.tolist()


@pytest.mark.parametrize(("kind", "ranks"), [("qwen3_moe", 1), ("glm4_moe", 2)])
def test_a_mixture_of_experts_matches_transformers(kind, ranks, tmp_path):
    from vllm import SamplingParams

    model, prompt = save_model(kind, tmp_path, **MIXTURES[kind]), list(range(20))
    with engine(tmp_path, tensor_parallel_size=ranks) as llm:
        settings = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
        answer = llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)[0].outputs[0]
        for replayed, expected in llm.collective_rpc(replay_experts):
            assert replayed == expected
    best = model(torch.tensor([[*prompt, *answer.token_ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert list(answer.token_ids) == best.indices.tolist()
    assert answer.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-4)


def greedy():
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def answer_of(llm, **request):
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, greedy(), use_tqdm=False, **request)
    return list(output.outputs[0].token_ids)


def expected_of(model):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, len(PROMPT) :].tolist()


def test_data_parallel_ranks_share_their_experts_over_loopback(tmp_path):
    from vllm import AsyncEngineArgs, AsyncLLMEngine

    expected = expected_of(save_model("qwen3_moe", tmp_path, num_experts=4))

    async def serve():
        llm = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(str(tmp_path), data_parallel_size=2, **SMALL))
        try:
            for rank in range(2):  # the other one is idle
                outputs = llm.generate({"prompt_token_ids": PROMPT}, greedy(), str(rank), data_parallel_rank=rank)
                assert [output async for output in outputs][-1].outputs[0].token_ids == expected
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sockets = [connection for process in processes for connection in process.net_connections()]
            assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        finally:
            llm.shutdown()

    asyncio.run(serve())


def test_deep_sleep_loses_the_weights_and_a_reload_brings_new_ones(tmp_path):
    old = expected_of(save_model("qwen3", tmp_path / "old"))
    new = expected_of(save_model("qwen3", tmp_path / "new", initializer_range=0.5))
    assert old != new
    with engine(tmp_path / "old", enable_sleep_mode=True, enforce_eager=False) as llm:
        assert answer_of(llm) == old
        llm.sleep(level=2)
        llm.wake_up()
        assert answer_of(llm) != old
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "new")})
        llm.reset_prefix_cache()
        assert answer_of(llm) == new


def test_load_weights_gives_the_new_model(tmp_path):
    """Its linear layers run on packed copies."""
    model = save_model("qwen3", tmp_path)
    with engine(tmp_path, enforce_eager=False) as llm:
        before = answer_of(llm)
        for layer in model.model.layers:
            layer.mlp.down_proj.weight.data.mul_(-30)
        llm.collective_rpc(lambda worker: worker.get_model().load_weights(model.state_dict().items()))
        llm.reset_prefix_cache()
        assert answer_of(llm) == expected_of(model) != before


def test_a_lora_adapter_acts_as_if_merged(tmp_path):
    from vllm.lora.request import LoRARequest

    model, down, up = save_model("qwen3", tmp_path / "base"), torch.randn(8, 64), torch.randn(64, 8)
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    with engine(tmp_path / "base", enable_lora=True, enforce_eager=False) as llm:
        plain, adapted = answer_of(llm), answer_of(llm, lora_request=LoRARequest("adapter", 1, str(tmp_path)))
    assert plain == expected_of(model)
    model.model.layers[0].self_attn.o_proj.weight.data += up @ down
    assert adapted == expected_of(model) != plain


def test_an_eager_engine_gives_the_speculator_a_dummy_run_with_attention(folders):
    from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator

    with (
        patch.object(EagleSpeculator, "propose", autospec=True, side_effect=EagleSpeculator.propose) as propose,
        harness.engine(folders["target"], folders["some"], "eagle3", enforce_eager=True),
    ):
        assert propose.call_args.kwargs["dummy_run"]
        assert propose.call_args.kwargs["attn_metadata"]


def compare_launch(stock, launch, tables, grid, *args, **kwargs):
    """Both start from the same memory and must leave the same. Block tables are reached through addresses."""
    tensors = [x for x in (*args, *tables) if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    stock[grid](*args, **kwargs)
    expected = [x.clone() for x in tensors]
    for tensor, saved in zip(tensors, before, strict=True):
        tensor.copy_(saved)
    launch(grid, *args, **kwargs)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0, equal_nan=True)


def compare_call(stock, ours, *args, **kwargs):
    def tokens(result):
        if isinstance(result, torch.Tensor):
            return result.dtype, result.tolist()
        return [(row.dtype, count.dtype, row[:count].tolist()) for row, count in zip(*result, strict=True)]

    result = ours(*args, **kwargs)
    assert tokens(result) == tokens(stock(*args, **kwargs))
    return result


def test_every_launch_of_a_replacement_matches_the_interpreted_kernel(folders, tmp_path, monkeypatch):
    from vllm import SamplingParams

    # The window splits the cache into groups, which takes other branches of the block table's kernels.
    head = models.partial_head()
    window = {"sliding_window": 16, "layer_types": ["sliding_attention"]}
    head = models.save(head._replace(config=head.config | window), tmp_path)
    with harness.engine(folders["target"], head, "eagle3") as llm:
        from graph_proposer.host import step

        (paging,) = llm.collective_rpc(lambda worker: worker.model_runner.block_tables)
        assert paging.num_kv_cache_groups > 1
        tables, calls = [*paging.input_block_tables, *(table.gpu for table in paging.block_tables)], Counter()

        def counted(name, compare, *args, **kwargs):
            calls[name] += 1
            return compare(*args, **kwargs)

        for name, (stock, ours) in step.install().items():
            if hasattr(ours, "launch"):
                compare = partial(compare_launch, stock, ours.launch, tables)
                monkeypatch.setattr(ours, "launch", partial(counted, name, compare))
            else:
                compare = partial(compare_call, stock, ours)
                monkeypatch.setattr(resolve_name(name), "_impl", partial(counted, name, compare))

        for wave, temperature in zip(harness.workload(), (0, 2), strict=True):
            prompts = [{"prompt_token_ids": prompt} for prompt, _ in wave]
            settings = [SamplingParams(temperature=temperature, max_tokens=count, seed=0) for _, count in wave]
            llm.generate(prompts, settings, use_tqdm=False)

    tables.clear()
    lookups = {
        "ngram": {"prompt_lookup_min": 2, "prompt_lookup_max": 3},
        "suffix": {"suffix_decoding_max_tree_depth": 5, "suffix_decoding_corpus_tokens": 256} | ADAPTIVE,
    }
    for method, speculative in lookups.items():
        with harness.engine(folders["target"], None, method, speculative=speculative) as llm:
            (paging,) = llm.collective_rpc(lambda worker: worker.model_runner.block_tables)
            tables[:] = [*paging.input_block_tables, *(table.gpu for table in paging.block_tables)]
            for prompt, settings in (request(seed, prompt_length=2) for seed in range(3 if method == "suffix" else 1)):
                llm.generate({"prompt_token_ids": prompt}, settings, use_tqdm=False)
    assert set(calls) == set(step.install())
