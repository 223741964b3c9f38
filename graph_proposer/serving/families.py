"""The draft models that the round serves, and where each keeps its parts. Weights are borrowed, never copied."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_proposer.draft.draft_model import DraftModel
from graph_proposer.draft.eagle import Eagle, EagleWeights
from graph_proposer.draft.eagle3 import Eagle3, Eagle3Weights
from graph_proposer.draft.head import Head
from graph_proposer.draft.mtp import Mtp, MtpWeights
from graph_proposer.draft.weights import BlockWeights, HeadWeights
from graph_proposer.serving.lender import Lender, tensor_of


class Family(NamedTuple):
    head: type[Head[Any]]
    layers: Callable[[Any], list[Any]]  # the model's decoder layers
    borrow: Callable[[Any, list[Any], Lender], HeadWeights]

    def weights(self, model: Any, is_plain: Callable[[Any], bool], vllm_config: Any = None) -> Any:
        """A layer that is not plain is called whole. Only one with experts needs `vllm_config`."""
        layers = self.layers(model)
        return self.borrow(model, layers, Lender(layers[0].post_attention_layernorm.weight, is_plain, vllm_config))


def family_of(model: Any) -> Family | None:
    """By the exact class's name. A subclass may have other maths, and each platform has Qwen3.5 classes of its own."""
    name = type(model).__name__
    return FAMILIES.get(type(model.model).__name__ if name == "TransformersForCausalLM" else name)


def logits_processor(model: Any) -> Any:
    return getattr(model, "logits_processor", None) or model.model.logits_processor


def _common(model: Any, layers: list[Any], lend: Lender, lm_head: Any, with_bias: bool = False) -> dict[str, Any]:
    attention = layers[0].self_attn
    rotary = getattr(attention, "rotary_emb", None)
    return lend.block(layers[0]) | {
        "later_blocks": [BlockWeights(**lend.block(layer)) for layer in layers[1:]],
        "embed_tokens": lend.embedding(model.model.embed_tokens),
        "lm_head": lend.output(lm_head, logits_processor(model).org_vocab_size, with_bias=with_bias),
        "eps": layers[0].post_attention_layernorm.variance_epsilon,
        "num_heads": attention.attn.num_heads,
        "head_dim": attention.attn.head_size,
        "cos_sin": _table_of_transformers(model, lend.like) if rotary is None else rotary.cos_sin_cache.to(lend.like),
        "interleaved_rotary": rotary is not None and not rotary.is_neox_style,
        "gated_attention": bool(getattr(attention, "attn_output_gate", False)),
    }


def _table_of_transformers(model: Any, like: Tensor) -> Tensor:
    """Transformers computes the angles on each call, with each half twice."""
    positions = torch.arange(model.model_config.max_model_len, device=like.device)
    return torch.cat([part[0].chunk(2, -1)[0] for part in model.model.rotary_emb(like, positions[None])], -1)


def _eagle3(model: Any, layers: list[Any], lend: Lender) -> Eagle3Weights:
    inner, d2t = model.model, model.draft_id_to_target_id
    has_fc = inner.use_aux_hidden_state
    return Eagle3Weights(
        **_common(model, layers, lend, model.lm_head),
        fc=lend.linear(inner.fc) if has_fc else None,
        d2t=None if d2t is None else tensor_of(d2t),
        hidden_norm=lend.norm(layers[0].hidden_norm),
        norm=lend.norm(inner.norm),
        states_width=inner.fc_input_size if has_fc else model.config.hidden_size,
        norm_before_fc=lend.norm(inner.input_norm) if has_fc else None,
        fc_norm=[lend.norm(norm) for norm in inner.fc_norm or ()] if has_fc else (),
        norm_before_residual=bool(getattr(model.config, "norm_before_residual", False)),
        norm_output=bool(inner.norm_output),
    )


def _eagle(model: Any, layers: list[Any], lend: Lender) -> EagleWeights:
    common = _common(model, layers, lend, model.lm_head)
    return EagleWeights(**common, fc=lend.linear(model.model.fc), norm=None, states_width=model.config.hidden_size)


def _mtp(names: str, model: Any, layers: list[Any], lend: Lender, **variant: Any) -> MtpWeights:
    """`names` are those of the embedding's norm, the state's norm, the projection and any final norm."""
    module = _mtp_module(model)
    embedding_norm, hidden_norm, fc, *final = map(module.get_submodule, names.split())
    return MtpWeights(
        **_common(model, layers, lend, module.shared_head.head if hasattr(module, "shared_head") else model.lm_head),
        embedding_norm=lend.norm(embedding_norm),
        hidden_norm=lend.norm(hidden_norm),
        fc=lend.linear(fc),
        norm=lend.norm(final[0]) if final else None,
        states_width=len(hidden_norm.weight),
        **variant,
    )


def _mtp_module(model: Any) -> Any:
    """The first. A run that would use several has gone to stock before it loads."""
    modules = getattr(model.model, "mtp_layers", None) or model.model.layers
    return next(iter(modules.values())) if isinstance(modules, torch.nn.ModuleDict) else model.model


def _draft_model(model: Any, layers: list[Any], lend: Lender) -> HeadWeights:
    common = _common(model, layers, lend, model.lm_head, with_bias=type(model).__name__ == "TransformersForCausalLM")
    return HeadWeights(**common, norm=lend.norm(model.model.norm), states_width=0)


def _all_layers(model: Any) -> list[Any]:
    return list(model.model.layers)


def _mtp_block(model: Any) -> list[Any]:
    module = _mtp_module(model)
    return [module.layers[0] if module is model.model else module.mtp_block]


def _mtp_family(names: str, **variant: Any) -> Family:
    return Family(Mtp, _mtp_block, partial(_mtp, names, **variant))


EAGLE3 = Family(Eagle3, _all_layers, _eagle3)
_QWEN_MTP = _mtp_family("pre_fc_norm_embedding pre_fc_norm_hidden fc norm")
_DRAFT_MODEL = Family(DraftModel, _all_layers, _draft_model)
FAMILIES = {
    "Eagle3LlamaForCausalLM": EAGLE3,
    "AscendEagle3LlamaForCausalLM": EAGLE3,
    "Eagle3Qwen3ForCausalLM": EAGLE3,
    "EagleLlamaForCausalLM": Family(Eagle, _all_layers, _eagle),
    "Glm4MoeMTP": _mtp_family("enorm hnorm eh_proj shared_head.norm", blank_first_token=True),
    "MiMoMTP": _mtp_family(
        "token_layernorm hidden_layernorm input_proj final_layernorm", hidden_first=True, blank_first_token=True
    ),
    "ErnieMTP": _mtp_family("mtp_emb_norm mtp_hidden_norm mtp_linear_proj", blank_first_token=True),
    "Qwen3NextMTP": _QWEN_MTP,
    "Qwen3_5MTP": _QWEN_MTP,
    "Qwen3_5MoeMTP": _QWEN_MTP,
    "Qwen3ForCausalLM": _DRAFT_MODEL,
    # Inside vLLM's Transformers backend.
    "LlamaModel": _DRAFT_MODEL,
    "Qwen2Model": _DRAFT_MODEL,
    "Qwen3Model": _DRAFT_MODEL,
}
