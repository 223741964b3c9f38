"""A tiny DeepSeek-V3 with its MTP head, built as the models in families.py are.

The host platform has no kernels for latent attention. So run it within `plain_attention()`, where vLLM expands the
same weights to ordinary keys and values.
"""

import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch

from tests.engine.families import EXPERT_MLP, EXPERTS, MLP, SHAPE, Pair, Tensors
from tests.engine.models import HIDDEN
from tests.support.heads import Checkpoint

HEADS, QUERY_RANK = 4, 48


class Widths(NamedTuple):
    latent: int = 32
    unrotated: int = 16  # of a head's query and key, as is `rotated`
    rotated: int = 16
    value: int = 16


TINY, PUBLISHED = Widths(), Widths(512, 128, 64, 128)


def _layer(tensors, widths, prefix, gain, *, dense=False):
    attention = f"{prefix}.self_attn"
    tensors.linear(f"{attention}.q_a_proj", QUERY_RANK, HIDDEN)
    tensors.linear(f"{attention}.q_b_proj", HEADS * (widths.unrotated + widths.rotated), QUERY_RANK, 1.3)
    tensors.linear(f"{attention}.kv_a_proj_with_mqa", widths.latent + widths.rotated, HIDDEN, 1.3)
    tensors.linear(f"{attention}.kv_b_proj", HEADS * (widths.unrotated + widths.value), widths.latent, 1.3)
    tensors.linear(f"{attention}.o_proj", HIDDEN, HEADS * widths.value, gain)
    tensors.norm(f"{attention}.q_a_layernorm", width=QUERY_RANK)
    tensors.norm(f"{attention}.kv_a_layernorm", width=widths.latent)
    tensors.norm(f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm")
    if dense:
        return tensors.mlp(f"{prefix}.mlp", MLP, gain)
    tensors.linear(f"{prefix}.mlp.gate", EXPERTS, HIDDEN)
    tensors[f"{prefix}.mlp.gate.e_score_correction_bias"] = torch.linspace(-0.1, 0.1, EXPERTS)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
        tensors.mlp(f"{prefix}.mlp.{expert}", EXPERT_MLP, gain / 2)


def deepseek_v3(widths=TINY):
    tensors, module = Tensors().language_model(0, 0), "model.layers.2"
    _layer(tensors, widths, "model.layers.0", 0.2, dense=True)
    _layer(tensors, widths, "model.layers.1", 0.2)
    _layer(tensors, widths, module, 2.0)
    tensors.norm(*(f"{module}.{name}" for name in ("enorm", "hnorm", "shared_head.norm")))
    tensors.join(f"{module}.eh_proj")
    tensors[f"{module}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{module}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    config = {name: value for name, value in SHAPE.items() if name != "head_dim"} | {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_hidden_layers": 2,
        "num_nextn_predict_layers": 1, "num_key_value_heads": HEADS, "q_lora_rank": QUERY_RANK,
        "kv_lora_rank": widths.latent, "qk_nope_head_dim": widths.unrotated, "qk_rope_head_dim": widths.rotated,
        "v_head_dim": widths.value, "first_k_dense_replace": 1,
        "n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
        "moe_intermediate_size": EXPERT_MLP, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    }  # fmt: skip
    return Pair("mtp", Checkpoint(config, dict(tensors)), None)


@contextmanager
def plain_attention():
    from vllm import envs

    envs.disable_envs_cache()  # an earlier engine in this process has frozen them
    try:
        with patch.dict(os.environ, VLLM_MLA_DISABLE="1"):
            yield
    finally:
        envs.disable_envs_cache()
