"""What the workers will do with a draft, told from its configuration. It touches no device and loads no weights."""

from copy import copy
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.model_executor.models.utils import get_draft_quant_config
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype

from graph_proposer.checkpoint.report import Report
from graph_proposer.engine.draft.description import Description
from graph_proposer.engine.draft.module import architecture_named
from graph_proposer.engine.draft.shortlist import listed_ids
from graph_proposer.engine.handover import reason_in_draft
from graph_proposer.engine.settings import read_settings
from graph_proposer.methods import PREFIX
from graph_proposer.reasons import HandOver
from graph_proposer.serving.options import Options

_EXPERT_COUNTS = "n_routed_experts", "num_experts"  # in the families whose head has the target's experts


def forecast(vllm_config: Any, report: Report) -> None:
    """Adds the fact "served", or else the fault that will stop the workers."""
    spec = vllm_config.speculative_config
    options = Options.parse(spec.speculator_options)
    target = get_model_architecture(vllm_config.model_config)[0]
    if spec.uses_aux_hidden_states and not supports_eagle3(target):
        message = f"vLLM's {target.__name__} cannot hand out the auxiliary states that this draft reads."
        cure = 'Use a draft that needs none, as with "method" set to "graph_eagle" or "graph_draft_model".'
        return report.fault("unsupported_target", message, cure)
    k = spec.num_speculative_tokens
    if spec.custom_method is None:
        unprefixed = f'a method without "{PREFIX}"'
        summary = f"by vLLM's stock speculator, because graph-proposer does not serve {unprefixed} (k = {k})"
        return report.fact("served", summary, by="stock", reason=unprefixed, k=k)

    # Only the workers read these two, and each raises if it is malformed.
    get_draft_quant_config(vllm_config)
    listed = listed_ids(options.shortlist, vllm_config)
    if listed and report.draft_tokens is not None and report.draft_tokens.isdisjoint(listed):
        message = "speculator_options.shortlist cannot be used: none of its tokens is in the head's own vocabulary."
        return report.fault("empty_shortlist", message, "Leave the option out, or build the list from other texts.")
    workers_config = _as_a_worker_has_it(vllm_config)
    settings = read_settings(workers_config)
    hand_over = settings.hand_over or _reason_in_files(workers_config)
    label = hand_over and settings.label_of(hand_over)
    if label and options.strict:
        message = f"graph-proposer does not serve {label}, and speculator_options.strict is set."
        return report.fault("strict", message, 'Set "strict" to false, and vLLM\'s stock speculator drafts.')
    if label:
        summary = f"by vLLM's stock speculator, because graph-proposer does not serve {label}"
    elif settings.no_graphs:
        summary = f"by graph-proposer's round, but with no graphs because of {settings.no_graphs.label}"
    else:
        summary = f"in graph-proposer's graph, on {settings.backend}"
    report.fact("served", f"{summary} (k = {k})", by="stock" if label else "graph", reason=label, k=k)


def _as_a_worker_has_it(vllm_config: Any) -> Any:
    """vLLM makes each data-parallel rank of a dense target an engine of its own."""
    config = copy(vllm_config)
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config = copy(config.parallel_config)
        config.parallel_config.reconfigure_for_independent_dp_rank()
    return config


def _reason_in_files(vllm_config: Any) -> HandOver | None:
    draft = vllm_config.speculative_config.draft_model_config
    name = get_model_architecture(draft)[0].__name__
    if is_wrapped := name == "TransformersForCausalLM":
        name = MODEL_MAPPING_NAMES.get(draft.hf_text_config.model_type)
    if architecture_named(name) is None:
        return HandOver.ARCHITECTURE
    return reason_in_draft(_describe(vllm_config, is_wrapped=is_wrapped), vllm_config)


def _describe(vllm_config: Any, *, is_wrapped: bool) -> Description:
    """What `describe` will find in a module of one of the FAMILIES, which may be Transformers' own in a wrapper."""
    spec, cache = vllm_config.speculative_config, vllm_config.cache_config
    config = spec.draft_model_config.hf_text_config.to_dict()
    # An MTP head's layer types are the target's, and none of them applies to it.
    kinds = (spec.method != "mtp" and config.get("layer_types")) or ["full_attention"]
    windows = {config.get("sliding_window") if kind == "sliding_attention" else None for kind in kinds}
    rope, is_ordinary = config.get("rope_parameters") or {}, config.get("is_causal", True)
    if spec.speculator_config.projects_context_kv:  # a block draft, whose round also serves attention both ways
        block = config.get("dflash_config") or {}
        is_ordinary = not block.get("attention_sink_bias", config.get("add_swa_attention_sink_bias"))
        slides = block.get("use_swa") or "sliding_attention" in kinds
        windows = {block.get("swa_window_size", config.get("sliding_window")) if slides else None}
    has_rotary_table = rope.get("rope_type") != ("dynamic" if is_wrapped else "longrope")
    if is_wrapped:  # vLLM turns Transformers' dynamic RoPE into a plain one where no text can grow enough to rescale it
        has_rotary_table |= spec.draft_model_config.max_model_len <= config.get("max_position_embeddings", 0)
    return Description(
        shards={vllm_config.parallel_config.tensor_parallel_size},
        cache_dtypes={kv_cache_dtype_str_to_dtype(spec.kv_cache_dtype or cache.cache_dtype, vllm_config.model_config)},
        sliding_windows={size for window in windows if (size := window or cache.sliding_window)},
        has_experts=any(map(config.get, _EXPERT_COUNTS)),
        has_ordinary_attention=is_ordinary,
        has_rotary_table=has_rotary_table,
        has_swiglu=config.get("hidden_act", "silu") in ("silu", "swish"),
        has_layer_scales=bool(config.get("layer_scale")),
        logit_scale=1.0 if config.get("logit_scale") is None else config["logit_scale"],
    )
