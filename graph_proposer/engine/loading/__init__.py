"""From vLLM's draft modules to the round's weights. A new family is a file here, one in draft/, and a row below."""

from collections.abc import Callable
from typing import Any

from torch import nn

from graph_proposer.checkpoint.block import ARCHITECTURES
from graph_proposer.engine.config.stock_class import other_stock_class
from graph_proposer.families import dflash
from graph_proposer.families import draft_model
from graph_proposer.families import dspark
from graph_proposer.families import eagle
from graph_proposer.families import eagle3
from graph_proposer.families import mtp
from graph_proposer.engine.loading.embedding_scale import scale_embedding
from graph_proposer.engine.draft.module import LoadedDraft
from graph_proposer.engine.loading.padding import hide_padding
from graph_proposer.engine.loading.sharing import load_beside

# By the exact class's name. A subclass may have other maths, and each platform has Qwen3.5 classes of its own.
FAMILIES = {
    "Eagle3LlamaForCausalLM": eagle3.EAGLE3,
    "AscendEagle3LlamaForCausalLM": eagle3.EAGLE3,
    "Eagle3Qwen3ForCausalLM": eagle3.EAGLE3,
    "EagleLlamaForCausalLM": eagle.EAGLE,
    "Glm4MoeMTP": mtp.GLM,
    "MiMoMTP": mtp.MIMO,
    "ErnieMTP": mtp.ERNIE,
    "Qwen3NextMTP": mtp.QWEN,
    "Qwen3_5MTP": mtp.QWEN,
    "Qwen3_5MoeMTP": mtp.QWEN,
    "DFlashQwen3ForCausalLM": dflash.DFLASH,
    "Qwen3DSparkForCausalLM": dspark.DSPARK,
    "AscendQwen3DSparkForCausalLM": dspark.DSPARK,
    "Qwen3ForCausalLM": draft_model.DRAFT_MODEL,
    # Inside vLLM's Transformers backend.
    "LlamaModel": draft_model.DRAFT_MODEL,
    "Qwen2Model": draft_model.DRAFT_MODEL,
    "Qwen3Model": draft_model.DRAFT_MODEL,
}


def load_draft(target: nn.Module, load: Callable[[nn.Module], nn.Module], vllm_config: Any) -> Any:
    """`load` is stock's loader, given a target. What it gets wrong is put right here, for stock's drafting too."""
    spec = vllm_config.speculative_config
    # Other block drafts, such as DeepSeek-V4's, take more from their target than two layers.
    is_unknown_block = spec.speculator_config.projects_context_kv and not (
        ARCHITECTURES & set(spec.draft_model_config.architectures)
    )
    if not spec.uses_target_hidden_states or other_stock_class(spec) or is_unknown_block:
        return load(target)
    with eagle.keeping_fc_bias():
        draft = load_beside(target, load, vllm_config)
    hide_padding(draft, vllm_config.model_config.get_vocab_size())
    if spec.speculator_config.projects_context_kv:
        scale_embedding(draft)
    return draft


def recognize(model: Any) -> LoadedDraft | None:
    name = type(model).__name__
    family = FAMILIES.get(type(model.model).__name__ if name == "TransformersForCausalLM" else name)
    return family and LoadedDraft(model, family, family.layers(model))
