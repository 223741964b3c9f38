"""Each row of the hand-over table, on the objects of a real engine."""

from contextlib import ExitStack
from functools import reduce
from types import SimpleNamespace

import pytest
import torch

from graph_proposer.draft.eagle3 import Eagle3
from graph_proposer.draft.operators import Operators
from tests.engine.conftest import HEADS
from tests.engine.harness import engine
from tests.support import matrix
from tests.support.rig import Rig
from tests.support.simulation import Simulation

pytestmark = pytest.mark.slow

LAYER = "model.model.layers.0"
ATTENTION = f"{LAYER}.self_attn"


def settings():
    """Each reason, and the attributes that bring it about."""
    parallel, experts = "vllm_config.parallel_config", {f"{LAYER}.mlp.experts": object()}
    return {
        "vLLM's own CPU build": {"platform.is_cpu": lambda: True},
        "weight updates": {"vllm_config.weight_transfer_config": object()},
        "watermarking": {"vllm_config.watermark_config": object()},
        "adaptive verification": {"speculative_config.enable_adaptive_verification": True},
        "context parallelism": {f"{parallel}.decode_context_parallel_size": 2},
        "pipeline parallelism": {f"{parallel}.pipeline_parallel_size": 2},
        "NCCL symmetric memory": {"envs.VLLM_USE_NCCL_SYMM_MEM": True},
        "LoRA": {"vllm_config.lora_config": object()},
        "latent attention (MLA)": {"draft_model_config": SimpleNamespace(use_mla=True)},
        "this draft architecture": {"model": torch.nn.Module()},
        "data parallelism with an MoE or stand-alone draft": {f"{parallel}.data_parallel_size": 2} | experts,
        "experts that are sequence-parallel or rebalanced": {f"{parallel}.enable_eplb": True} | experts,
        "a draft that is split otherwise than the target": {f"{ATTENTION}.o_proj.tp_size": 2},
        "this kind of attention": {f"{ATTENTION}.attn.has_sink": True},
        "a sliding window below 2k + 2": {f"{ATTENTION}.attn.sliding_window": 7},
        "this kind of rotary embedding": {f"{ATTENTION}.rotary_emb": torch.nn.Module()},
        "an activation other than SiLU": {f"{LAYER}.mlp.act_fn": torch.nn.GELU()},
        "layer scales": {f"{LAYER}.layer_scale": True},
        "a logit scale that is not positive": {"model.logits_processor.scale": -1.0},
        "a quantized KV cache": {f"{ATTENTION}.attn.kv_cache_torch_dtype": torch.uint8},
    }


@pytest.fixture
def speculator(folders):
    with engine(folders["target"], folders["none"], enforce_eager=True, compilation_config=None) as llm:
        yield llm.collective_rpc(lambda worker: worker.model_runner.speculator)[0]


def test_every_row_matches_its_setting(speculator):
    from graph_proposer.serving.handover import HANDOVERS, current_platform, envs

    speculator.platform, speculator.envs = current_platform, envs
    assert settings().keys() == HANDOVERS.keys()
    for reason, changes in settings().items():
        assert speculator.handover_reason() is None
        with ExitStack() as undo:
            for path, value in changes.items():
                *parents, name = path.split(".")
                owner = reduce(getattr, parents, speculator)
                if hasattr(owner, name):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, value)
            assert speculator.handover_reason() == reason


def test_borrowed_layers(speculator):
    """Nothing is copied. And layers can be called whole: the path of quantized heads, whose kernels the host lacks."""
    from graph_proposer.serving.borrow import borrow_eagle3

    weights, layer = speculator.head.weights, speculator.model.model.layers[0]
    assert weights.qkv_proj.weight.data_ptr() == layer.self_attn.qkv_proj.weight.data_ptr()
    assert weights.embed_tokens.layer.weight.data_ptr() == speculator.model.model.embed_tokens.weight.data_ptr()
    assert speculator.create_reader(layer.self_attn.attn).keys.data_ptr() == layer.self_attn.attn.kv_cache.data_ptr()

    weights = borrow_eagle3(speculator.model, is_plain=lambda layer: False)
    assert not weights.is_plain
    matrix.chunked_prefill_beside_decodes(Simulation(Rig(HEADS["none"], 3, head=Eagle3(weights, Operators()))))


def test_dummy_runs_write_nothing(folders):
    with engine(folders["target"], folders["none"]) as llm:
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        cache = runner.speculator.model.model.layers[0].self_attn.attn.kv_cache
        llm.generate({"prompt_token_ids": [1] * 20}, use_tqdm=False)  # leaves stale block tables
        before = cache[1:].clone()
        runner._dummy_run(40, skip_attn=True, is_profile=True)
        runner._dummy_run(8, uniform_decode=True)
        assert before.any() and torch.equal(cache[1:], before)
