"""What the round does not serve. A run that matches a row gets the stock speculator, whole.

The round bypasses vLLM's attention layer and its draft sampler, and other features hang on both. A platform may add
rows of its own.
"""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

from graph_proposer.round.devices import DEVICES, device_of
from graph_proposer.serving.options import Options
from graph_proposer.engine.config.stock_class import other_stock_class
from graph_proposer.engine.draft.description import Description

# Gathering moves 18 bytes for each 16-bit key or value: it copies, masks, widens and then reads. Stock reads 2.
GATHER_COST = 9

# Each row takes a VllmConfig. They are decided before any weights load.
IN_SETTINGS: dict[str, Callable[[Any], object]] = {
    "vLLM's own CPU build": lambda c: current_platform.is_cpu(),  # it discards weights once it has packed them
    # The round would have no graphs there, and would gather the whole block table.
    "this kind of device": lambda c: current_platform.device_type not in DEVICES and _options(c).backend == "auto",
    "watermarking": lambda c: c.watermark_config is not None,
    "adaptive verification": lambda c: c.speculative_config.enable_adaptive_verification,
    "context parallelism": lambda c: (
        c.speculative_config.target_parallel_config.decode_context_parallel_size > 1
        or c.parallel_config.prefill_context_parallel_size > 1
    ),
    "pipeline parallelism": lambda c: c.parallel_config.pipeline_parallel_size > 1,
    # The target then has slots and attention metadata only for each micro-batch, and `propose` is given none.
    "micro-batching": lambda c: c.parallel_config.use_ubatching,
    # Its all-reduce switches to the memory pool of vLLM's graphs, and ours have their own.
    "NCCL symmetric memory": lambda c: envs.VLLM_USE_NCCL_SYMM_MEM,
    # The ranks take the round's size from the target's step. A consumer may not agree on that, and the others may lose
    # or gain a rank between two votes.
    "an MoE or stand-alone draft on data-parallel ranks that are elastic, fault-tolerant or KV consumers": lambda c: (
        drafts_in_step(c) and _may_not_agree(c)
    ),
    "LoRA": lambda c: c.lora_config is not None,
    "latent attention (MLA)": lambda c: c.speculative_config.draft_model_config.use_mla,
    # The cache would say so too, but `check` has none to ask.
    "draft layers in several KV cache groups": lambda c: (
        c.speculative_config.speculator_config.projects_context_kv
        and len(set(getattr(c.speculative_config.draft_model_config.hf_config, "layer_types", None) or ())) > 1
        and not c.scheduler_config.disable_hybrid_kv_cache_manager
    ),
    # Such an engine only stores a block draft's context for another, and frees the rest of its weights.
    "prefill_context_kv_only": lambda c: c.speculative_config.prefill_context_kv_only,
    "dspark_draft_topk": lambda c: getattr(
        c.speculative_config.draft_model_config.hf_config, "dspark_draft_topk", None
    ),
}

# Each row takes the loaded draft's description, and the VllmConfig.
IN_DRAFT: dict[str, Callable[[Description, Any], object]] = {
    "experts that are sequence-parallel or rebalanced": lambda d, c: d.has_experts and moves_experts(c),
    "a draft that is split otherwise than the target": lambda d, c: (
        d.shards != {c.parallel_config.tensor_parallel_size}
    ),
    "this kind of attention": lambda d, c: not d.has_ordinary_attention,
    # The tail has up to 2k + 1 positions, and is not masked by the window.
    "a sliding window below 2k + 2": lambda d, c: any(
        window < 2 * c.speculative_config.num_speculative_tokens + 2 for window in d.sliding_windows
    ),
    "this kind of rotary embedding": lambda d, c: not d.has_rotary_table,
    "an activation other than SiLU": lambda d, c: not d.has_swiglu,
    "layer scales": lambda d, c: d.has_layer_scales,
    "a logit scale that is not positive": lambda d, c: d.logit_scale <= 0,
    "a quantized KV cache": lambda d, c: d.cache_dtypes != {c.model_config.dtype},
    "a sliding window on an accelerator": lambda d, c: any(_loses_by_gathering(size, c) for size in d.sliding_windows),
}


def drafts_in_step(vllm_config: Any) -> bool:
    """Whether data-parallel ranks must run each round together.

    A stand-alone draft has no experts, but stock's pass over its prompts waits for the other ranks.
    """
    spec = vllm_config.speculative_config
    is_coupled = spec.draft_model_config.is_moe or not spec.uses_target_hidden_states
    return bool(vllm_config.parallel_config.data_parallel_size > 1 and is_coupled)


def moves_experts(vllm_config: Any) -> bool:
    return bool(vllm_config.parallel_config.use_sequence_parallel_moe or vllm_config.parallel_config.enable_eplb)


def _options(vllm_config: Any) -> Options:
    return Options.parse(vllm_config.speculative_config.speculator_options)


def _loses_by_gathering(sliding_window: int, vllm_config: Any) -> bool:
    """A sliding layer gathers what stock's kernel reads in place. Only a far shorter `window` makes up for that."""
    options, read_by_stock = _options(vllm_config), min(sliding_window, vllm_config.model_config.max_model_len)
    if options.backend != "auto" or not device_of(current_platform.device_type).is_accelerator:
        return False
    return GATHER_COST * (options.window or read_by_stock) > read_by_stock


def _may_not_agree(vllm_config: Any) -> bool:
    parallel, transfer = vllm_config.parallel_config, vllm_config.kv_transfer_config
    return bool(parallel.enable_elastic_ep or parallel.enable_fault_tolerance or (transfer and transfer.is_kv_consumer))


def reason_in_settings(vllm_config: Any) -> str | None:
    if other := other_stock_class(vllm_config.speculative_config):
        return f"drafts that need {other.__name__.removesuffix('Config')}"
    return next((reason for reason, matches in IN_SETTINGS.items() if matches(vllm_config)), None)


def reason_in_draft(description: Description, vllm_config: Any) -> str | None:
    return next((reason for reason, matches in IN_DRAFT.items() if matches(description, vllm_config)), None)
