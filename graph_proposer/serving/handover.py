"""The one table of what the round does not serve. A run that matches a row gets the stock speculator, whole.

The round bypasses vLLM's attention layer and its draft sampler, and other features hang on both.
"""

from collections.abc import Callable
from typing import Any

from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.platforms import current_platform


def _attention(speculator: Any) -> Any:
    return speculator.model.model.layers[0].self_attn


def _has_plain_rotary(speculator: Any) -> bool:
    """Whether the rotation is by halves of the whole head, with one table row a position."""
    attention = _attention(speculator)
    rotary, settings = attention.rotary_emb, getattr(speculator.model.config, "rope_parameters", None) or {}
    return bool(
        settings.get("rope_type", "default") in ("default", "linear", "llama3", "ntk", "dynamic", "yarn")
        and "mrope_section" not in settings
        and rotary.is_neox_style
        and rotary.rotary_dim == attention.head_dim
    )


# In order: a row may rely on those above it not matching.
HANDOVERS: dict[str, Callable[[Any], object]] = {
    "vLLM's own CPU build": lambda s: current_platform.is_cpu(),  # it discards weights once it has packed them
    "weight updates": lambda s: s.vllm_config.weight_transfer_config is not None,  # packed copies would go stale
    "a KV connector": lambda s: s.vllm_config.kv_transfer_config and s.vllm_config.kv_transfer_config.kv_connector,
    "watermarking": lambda s: s.vllm_config.watermark_config is not None,
    "adaptive verification": lambda s: s.speculative_config.enable_adaptive_verification,
    "probabilistic draft sampling": lambda s: s.speculative_config.draft_sample_method != "greedy",
    "context parallelism": lambda s: (
        s.speculative_config.target_parallel_config.decode_context_parallel_size > 1
        or s.vllm_config.parallel_config.prefill_context_parallel_size > 1
    ),
    "data parallelism": lambda s: s.vllm_config.parallel_config.data_parallel_size > 1,
    "pipeline parallelism": lambda s: s.vllm_config.parallel_config.pipeline_parallel_size > 1,
    "LoRA": lambda s: s.vllm_config.lora_config is not None,
    "sleep mode": lambda s: s.vllm_config.model_config.enable_sleep_mode,
    "multimodal draft inputs": lambda s: s.supports_mm_inputs,
    "this draft architecture": lambda s: not isinstance(s.model, Eagle3LlamaForCausalLM),
    "a head of several layers": lambda s: len(s.model.model.layers) > 1,
    "the head's sliding window": lambda s: _attention(s).attn.sliding_window is not None,
    "this kind of rotary embedding": lambda s: not _has_plain_rotary(s),
    "a logit scale that is not positive": lambda s: s.model.logits_processor.scale <= 0,
    "a quantized KV cache": lambda s: _attention(s).attn.kv_cache_torch_dtype != s.dtype,
}


def handover_reason(speculator: Any) -> str | None:
    """Call once the stock speculator has loaded the draft."""
    return next((reason for reason, matches in HANDOVERS.items() if matches(speculator)), None)
