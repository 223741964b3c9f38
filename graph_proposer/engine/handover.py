"""What the round does not serve. A run that matches a row is drafted by vLLM's stock speculator.

The round bypasses vLLM's attention layer and its draft sampler, and other features hang on both. A platform may add
rows of its own. In each table the first row that matches gives the reason.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.platforms import current_platform

from graph_proposer.engine.config.stock_class import other_stock_class
from graph_proposer.engine.draft.layers import (
    has_experts,
    has_rotary_table,
    has_swiglu,
    is_ordinary,
    logits_processor_of,
)
from graph_proposer.engine.platforms import platform_class
from graph_proposer.reasons import HandOver, first_match
from graph_proposer.round.devices import DEVICES
from graph_proposer.serving.options import Options


def reason_in_settings(vllm_config: Any) -> HandOver | None:
    """These are decided before any weights load."""
    spec, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    draft_config = spec.draft_model_config.hf_config
    return first_match(
        {
            HandOver.OTHER_SPECULATOR: other_stock_class(spec),
            # The round would have no graphs there, and would gather the whole block table.
            HandOver.UNKNOWN_DEVICE: (
                current_platform.device_type not in DEVICES and _options(vllm_config).backend == "auto"
            ),
            HandOver.WATERMARKING: vllm_config.watermark_config is not None,
            HandOver.CONTEXT_PARALLELISM: (
                spec.target_parallel_config.decode_context_parallel_size > 1
                or parallel.prefill_context_parallel_size > 1
            ),
            HandOver.PIPELINE_PARALLELISM: parallel.pipeline_parallel_size > 1,
            # The target then has slots and attention metadata only for each micro-batch, and `propose` is given none.
            HandOver.MICRO_BATCHING: parallel.use_ubatching,
            # Its all-reduce switches to the memory pool of vLLM's graphs, and ours have their own.
            HandOver.SYMMETRIC_MEMORY: envs.VLLM_USE_NCCL_SYMM_MEM,
            HandOver.RANKS_MAY_DISAGREE: drafts_in_lockstep(vllm_config) and _may_not_agree(vllm_config),
            HandOver.LORA: vllm_config.lora_config is not None,
            HandOver.LATENT_ATTENTION: spec.draft_model_config.use_mla,
            HandOver.CONTEXT_ONLY: spec.prefill_context_kv_only,
            HandOver.NO_VERIFICATION: getattr(spec, "prefill_skip_draft_verification", False),  # new in vLLM 0.36
            HandOver.OTHER_DTYPE: spec.draft_model_config.dtype != vllm_config.model_config.dtype,
            HandOver.DRAFT_TOPK: getattr(draft_config, "dspark_draft_topk", None),
        }
    )


def reason_in_draft(model: Any, layers: Sequence[Any], vllm_config: Any) -> HandOver | None:
    """Takes vLLM's draft module and its decoder layers."""
    spec = vllm_config.speculative_config
    k = spec.num_speculative_tokens
    attentions = [layer.self_attn.attn for layer in layers]
    windows = [attention.sliding_window for attention in attentions if attention.sliding_window]
    experts_move = vllm_config.parallel_config.enable_eplb and spec.draft_enable_eplb
    dtype = vllm_config.model_config.dtype
    return first_match(
        {
            HandOver.MOVING_EXPERTS: experts_move and any(map(has_experts, layers)),
            HandOver.ATTENTION: not all(map(is_ordinary, attentions)),
            # The tail has up to 2k + 1 positions, and is not masked by the window.
            HandOver.SHORT_SLIDING_WINDOW: any(size < 2 * k + 2 for size in windows),
            HandOver.ROTARY_EMBEDDING: not has_rotary_table(model, layers),
            HandOver.ACTIVATION: not all(map(has_swiglu, layers)),
            HandOver.LAYER_SCALES: any(getattr(layer, "layer_scale", False) for layer in layers),
            HandOver.LOGIT_SCALE: logits_processor_of(model).scale <= 0,
            HandOver.QUANTIZED_CACHE: not all(_can_read(attention, dtype) for attention in attentions),
        }
    )


def drafts_in_lockstep(vllm_config: Any) -> bool:
    """Whether data-parallel ranks must run each round together.

    A stand-alone draft has no experts, but stock's pass over its prompts waits for the other ranks.
    """
    spec = vllm_config.speculative_config
    is_coupled = spec.draft_model_config.is_moe or not spec.uses_target_hidden_states
    return bool(vllm_config.parallel_config.data_parallel_size > 1 and is_coupled)


def _can_read(attention: Any, dtype: torch.dtype) -> bool:
    """Whether a layer's cache is in the model's dtype, or quantized in a way that the platform reads."""
    return attention.kv_cache_torch_dtype == dtype or attention.kv_cache_dtype in platform_class().quantized_caches


def _options(vllm_config: Any) -> Options:
    return Options.parse(vllm_config.speculative_config.speculator_options)


def _may_not_agree(vllm_config: Any) -> bool:
    """The ranks take the round's size from the target's step.

    Elastic and fault-tolerant ranks may lose or gain a peer between two votes. vllm-ascend lets KV consumers with
    expert parallelism go without that agreement, unless the draft has experts too and is not a DSpark.
    """
    spec, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    transfer = vllm_config.kv_transfer_config
    may_skip_it = transfer and transfer.is_kv_consumer and parallel.enable_expert_parallel
    draft_needs_it = spec.draft_model_config.is_moe and spec.method != "dspark"
    return bool(parallel.enable_elastic_ep or parallel.enable_fault_tolerance or (may_skip_it and not draft_needs_it))
