"""What the families share when they borrow a module's weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights
from graph_proposer.round.base import Round
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.selfcheck.reference import Comparison
from graph_proposer.selfcheck.stepwise import StepwiseComparison
from graph_proposer.engine.draft.view import Lender, forward_context


class Family(NamedTuple):
    head: type[Head[Any]]  # its maths
    borrow: Callable[["LoadedDraft", Lender], HeadWeights]
    layers: Callable[[Any], list[Any]] = lambda model: list(model.model.layers)  # the module's decoder layers
    round: type[Round] = StepwiseRound
    # For the self-check. The first is given a StockModule.
    comparison: Callable[[Any], Comparison] = StepwiseComparison
    # By vLLM's module: from what drafts are picked from [rows, width], to [rows, vocab].
    logits: Callable[[Any, Tensor], Tensor] = lambda model, states: model.compute_logits(states)


class LoadedDraft(NamedTuple):
    model: Any  # vLLM's module
    family: Family
    layers: list[Any]

    @property
    def attentions(self) -> list[Any]:
        return [layer.self_attn.attn for layer in self.layers]

    @property
    def like(self) -> Tensor:
        """It has the dtype and device of the draft's activations."""
        weight: Tensor = self.layers[0].post_attention_layernorm.weight
        return weight

    @property
    def logits_processor(self) -> Any:
        return getattr(self.model, "logits_processor", None) or self.model.model.logits_processor

    def logits(self, vllm_config: Any, states: Tensor) -> Tensor:
        with forward_context(vllm_config, len(states)):
            return self.family.logits(self.model, states)


def common_fields(draft: LoadedDraft, lend: Lender, lm_head: Any, *, with_bias: bool = False) -> dict[str, Any]:
    """Of HeadWeights, those that every module keeps in the same place."""
    model, attention = draft.model, draft.layers[0].self_attn
    rotary = getattr(attention, "rotary_emb", None)
    return {
        "blocks": [lend.block(layer) for layer in draft.layers],
        "embed_tokens": lend.embedding(model.model.embed_tokens),
        "lm_head": lend.output(lm_head, draft.logits_processor.org_vocab_size, with_bias=with_bias),
        "eps": draft.layers[0].post_attention_layernorm.variance_epsilon,
        "num_heads": attention.attn.num_heads,
        "head_dim": attention.attn.head_size,
        "cos_sin": _table_of_transformers(model, draft.like) if rotary is None else rotary.cos_sin_cache.to(draft.like),
        "interleaved_rotary": rotary is not None and not rotary.is_neox_style,
        "gated_attention": bool(getattr(attention, "attn_output_gate", False)),
    }


def _table_of_transformers(model: Any, like: Tensor) -> Tensor:
    """Transformers computes the angles on each call, with each half twice."""
    positions = torch.arange(model.model_config.max_model_len, device=like.device)
    return torch.cat([part[0].chunk(2, -1)[0] for part in model.model.rotary_emb(like, positions[None])], -1)
