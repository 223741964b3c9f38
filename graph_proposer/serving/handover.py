"""The one table of what the round does not serve. A run that matches a row gets the stock speculator, whole.

The round bypasses vLLM's attention layer and its draft sampler, and other features hang on both.
"""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from graph_proposer.serving.families import family_of, logits_processor
from graph_proposer.serving.lender import has_experts


def _has_rotary_table(speculator: Any) -> bool:
    """Whether a position's angles are one row of a table, whatever the length of the text."""
    model = speculator.model
    if not hasattr(speculator.layers[0].self_attn, "rotary_emb"):  # Transformers rescales these two as a text grows
        return model.model.rotary_emb.rope_type not in ("dynamic", "longrope")
    return all(hasattr(layer.self_attn.rotary_emb, "cos_sin_cache") for layer in speculator.layers)


def _is_plain_attention(attention: Any) -> bool:
    return bool(
        attention.attn_type == "decoder"
        and attention.head_size_v == attention.head_size
        and abs(attention.impl.scale * attention.head_size**0.5 - 1) < 1e-6
        and not (attention.has_sink or attention.kv_sharing_target_layer_name)
        and not getattr(attention.impl, "logits_soft_cap", None)
    )


def _has_swiglu(layer: Any) -> bool:
    return has_experts(layer) or any("SiluAndMul" in type(module).__name__ for module in layer.mlp.modules())


def _needs_other_data_ranks(speculator: Any) -> bool:
    """An idle rank runs no round of ours. Experts may be spread over ranks, and stock's stand-alone prefill syncs."""
    is_coupled = speculator.method == "draft_model" or any(map(has_experts, speculator.layers))
    return speculator.vllm_config.parallel_config.data_parallel_size > 1 and is_coupled


# In order: a row may rely on those above it not matching.
HANDOVERS: dict[str, Callable[[Any], object]] = {
    "vLLM's own CPU build": lambda s: current_platform.is_cpu(),  # it discards weights once it has packed them
    "weight updates": lambda s: s.vllm_config.weight_transfer_config is not None,  # vLLM tells us of none to the draft
    "watermarking": lambda s: s.vllm_config.watermark_config is not None,
    "adaptive verification": lambda s: s.speculative_config.enable_adaptive_verification,
    "context parallelism": lambda s: (
        s.speculative_config.target_parallel_config.decode_context_parallel_size > 1
        or s.vllm_config.parallel_config.prefill_context_parallel_size > 1
    ),
    "pipeline parallelism": lambda s: s.vllm_config.parallel_config.pipeline_parallel_size > 1,
    # Its all-reduce switches to the memory pool of vLLM's graphs, and ours have their own.
    "NCCL symmetric memory": lambda s: envs.VLLM_USE_NCCL_SYMM_MEM,
    "LoRA": lambda s: s.vllm_config.lora_config is not None,
    "latent attention (MLA)": lambda s: s.draft_model_config.use_mla,
    "this draft architecture": lambda s: family_of(s.model) is None,
    "data parallelism with an MoE or stand-alone draft": _needs_other_data_ranks,
    "experts that are sequence-parallel or rebalanced": lambda s: (
        any(map(has_experts, s.layers))
        and (s.vllm_config.parallel_config.use_sequence_parallel_moe or s.vllm_config.parallel_config.enable_eplb)
    ),
    "a draft that is split otherwise than the target": lambda s: any(
        layer.self_attn.o_proj.tp_size != get_tp_group().world_size for layer in s.layers
    ),
    "this kind of attention": lambda s: not all(map(_is_plain_attention, s.attentions)),
    "a sliding window below 2k + 2": lambda s: any(
        attention.sliding_window and attention.sliding_window < 2 * s.num_speculative_steps + 2
        for attention in s.attentions
    ),
    "this kind of rotary embedding": lambda s: not _has_rotary_table(s),
    "an activation other than SiLU": lambda s: not all(map(_has_swiglu, s.layers)),
    "layer scales": lambda s: any(getattr(layer, "layer_scale", False) for layer in s.layers),
    "a logit scale that is not positive": lambda s: logits_processor(s.model).scale <= 0,
    "a quantized KV cache": lambda s: any(attention.kv_cache_torch_dtype != s.dtype for attention in s.attentions),
}


def handover_reason(speculator: Any) -> str | None:
    """Call once the stock speculator has loaded the draft."""
    return next((reason for reason, matches in HANDOVERS.items() if matches(speculator)), None)
