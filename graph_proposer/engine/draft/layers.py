"""Questions about vLLM's draft module and its decoder layers."""

from collections.abc import Sequence
from typing import Any

TRANSFORMERS_WRAPPER = "TransformersForCausalLM"


def has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "experts")


def is_sequence_parallel(layer: Any) -> bool:
    """Whether each tensor-parallel rank holds only its share of the tokens between attention and the MLP.

    The round keeps all tokens on all ranks. Experts that are called whole take their share, and gather the results.
    """
    return bool(getattr(layer, "use_attn_reduce_scatter_for_moe", False))


def is_transformers_wrapper(model: Any) -> bool:
    """Whether this is vLLM's Transformers backend, with one of Transformers' own models inside."""
    return type(model).__name__ == TRANSFORMERS_WRAPPER


def logits_processor_of(model: Any) -> Any:
    return getattr(model, "logits_processor", None) or model.model.logits_processor


def is_ordinary(attention: Any) -> bool:
    """Whether it is a decoder's, scaled by head_size ** -0.5, with no sink, cap or shared cache."""
    return bool(
        attention.attn_type == "decoder"
        and attention.head_size_v == attention.head_size
        and abs(attention.impl.scale * attention.head_size**0.5 - 1) < 1e-6
        and not (attention.has_sink or attention.kv_sharing_target_layer_name)
        and not getattr(attention.impl, "logits_soft_cap", None)
    )


def has_rotary_table(model: Any, layers: Sequence[Any]) -> bool:
    """Whether a position's angles are one row of a table, whatever the length of the text."""
    if not hasattr(layers[0].self_attn, "rotary_emb"):  # Transformers rescales a dynamic one as a text grows
        return bool(model.model.rotary_emb.rope_type != "dynamic")
    return all(hasattr(layer.self_attn.rotary_emb, "cos_sin_cache") for layer in layers)


def has_swiglu(layer: Any) -> bool:
    return has_experts(layer) or any("SiluAndMul" in type(module).__name__ for module in layer.mlp.modules())
