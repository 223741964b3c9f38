"""The facts about a draft that decide whether the round can serve it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Description:
    """A set has the values of all layers."""

    shards: set[int]  # how many ranks a layer is split over
    cache_dtypes: set[torch.dtype]
    sliding_windows: set[int]
    has_experts: bool
    has_ordinary_attention: bool  # scaled by head_size ** -0.5, with no sink, cap or shared cache
    has_rotary_table: bool  # a position's angles are one row of a table, whatever the length of the text
    has_swiglu: bool
    has_layer_scales: bool
    logit_scale: float


def describe(model: Any, layers: Sequence[Any]) -> Description:
    """Takes vLLM's draft module, and the decoder layers of it that the round would run."""
    attentions = [layer.self_attn.attn for layer in layers]
    return Description(
        shards={layer.self_attn.o_proj.tp_size for layer in layers},
        cache_dtypes={attention.kv_cache_torch_dtype for attention in attentions},
        sliding_windows={attention.sliding_window for attention in attentions if attention.sliding_window},
        has_experts=any(map(has_experts, layers)),
        has_ordinary_attention=all(map(_is_ordinary, attentions)),
        has_rotary_table=_has_rotary_table(model, layers),
        has_swiglu=all(map(_has_swiglu, layers)),
        has_layer_scales=any(getattr(layer, "layer_scale", False) for layer in layers),
        logit_scale=logits_processor_of(model).scale,
    )


def has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "experts")


def is_transformers_wrapper(model: Any) -> bool:
    """Whether this is vLLM's Transformers backend, with one of Transformers' own models inside."""
    return type(model).__name__ == "TransformersForCausalLM"


def logits_processor_of(model: Any) -> Any:
    return getattr(model, "logits_processor", None) or model.model.logits_processor


def _is_ordinary(attention: Any) -> bool:
    return bool(
        attention.attn_type == "decoder"
        and attention.head_size_v == attention.head_size
        and abs(attention.impl.scale * attention.head_size**0.5 - 1) < 1e-6
        and not (attention.has_sink or attention.kv_sharing_target_layer_name)
        and not getattr(attention.impl, "logits_soft_cap", None)
    )


def _has_rotary_table(model: Any, layers: Sequence[Any]) -> bool:
    if not hasattr(layers[0].self_attn, "rotary_emb"):  # Transformers rescales a dynamic one as a text grows
        return bool(model.model.rotary_emb.rope_type != "dynamic")
    return all(hasattr(layer.self_attn.rotary_emb, "cos_sin_cache") for layer in layers)


def _has_swiglu(layer: Any) -> bool:
    return has_experts(layer) or any("SiluAndMul" in type(module).__name__ for module in layer.mlp.modules())
