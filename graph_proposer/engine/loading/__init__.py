"""Loads the draft with vLLM's own loader, and puts right what that gets wrong, for stock's drafting too."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.utils import get_model_architecture

from graph_proposer.engine.config.stock_class import other_stock_class
from graph_proposer.engine.loading.embedding_scale import scale_embedding
from graph_proposer.engine.loading.fc_bias import keeping_fc_bias
from graph_proposer.engine.loading.padding import hide_padding
from graph_proposer.engine.loading.sharing import load_beside
from graph_proposer.families import architecture_named


def load_draft(target: nn.Module, load: Callable[[nn.Module], nn.Module], vllm_config: Any) -> Any:
    """`load` is stock's loader, given a target."""
    spec = vllm_config.speculative_config
    # A block draft that no family lists, such as DeepSeek-V4's, may take more from its target than two layers.
    model_class, _ = get_model_architecture(spec.draft_model_config)
    is_unknown_block = spec.speculator_config.projects_context_kv and not architecture_named(model_class.__name__)
    if not spec.uses_target_hidden_states or other_stock_class(spec) or is_unknown_block:
        return load(target)
    with keeping_fc_bias():
        draft = load_beside(target, load, vllm_config)
    hide_padding(draft, vllm_config.model_config.get_vocab_size())
    if spec.speculator_config.projects_context_kv:
        scale_embedding(draft)
    return draft
