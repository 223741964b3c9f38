"""The host platform itself, against transformers and against the Triton kernels that it replaces."""

from contextlib import contextmanager

import pytest
import torch

from capture.replay import ReplayBackend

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


@contextmanager
def engine(folder, **settings):
    from vllm import LLM

    small = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": 1 << 20}
    llm = LLM(str(folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True, **small | settings)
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
