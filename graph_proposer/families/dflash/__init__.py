"""DFlash drafts with Qwen3's layers."""

from functools import partial
from typing import Any

from torch import Tensor

from graph_proposer.families.dflash.maths import BlockSampler, DFlash, DFlashWeights
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.selfcheck.block import BlockComparison
from graph_proposer.engine.loading.embedding_scale import missing_scale
from graph_proposer.engine.draft.module import Family, LoadedDraft, common_fields
from graph_proposer.engine.draft.view import Lender, forward_context, tensor_of


def block_fields(draft: LoadedDraft, lend: Lender, sample: BlockSampler) -> dict[str, Any]:
    """Those of DFlashWeights. `sample` is used under probabilistic drafting."""
    model, speculator = draft.model, lend.platform.speculator
    inner, d2t, has_fc = model.model, model.draft_id_to_target_id, model.model.use_aux_hidden_state
    return common_fields(draft, lend, model.lm_head) | {
        "fc": lend.linear(inner.fc) if has_fc else None,
        "states_width": inner.fc.input_size if has_fc else model.config.hidden_size,
        "hidden_norm": lend.norm(inner.hidden_norm),
        "norm": lend.norm(inner.norm),
        "d2t": None if d2t is None else tensor_of(d2t),
        "mask_token_id": speculator.parallel_drafting_token_id,
        "causal": model.get_draft_attn_causal(),
        "sample_from_anchor": speculator.sample_from_anchor,
        "mask_embedding": tensor_of(inner.mask_embedding) if inner.has_separate_mask_embedding else None,
        "attention_value_scale": draft.layers[0].self_attn.v_scale,
        "input_embedding_scale": missing_scale(model),
        "sample": None if speculator.draft_logits is None else lend.platform.whole(sample, (), speculator.draft_tokens),
    }


def rows_to_sample(speculator: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each draft, its request's slot and its own position, both [num_reqs, k]. Padded rows have slot -1."""
    k = speculator.num_speculative_steps
    slots = speculator.idx_mapping[: len(positions), None].expand(-1, k).contiguous()
    return slots, positions.long() + speculator.sample_col[:k] + 1


def _sample(speculator: Any, states: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
    """Stock's own sampler, so that its noise and what it stores are what the verifier expects."""
    slots, drafted = (x.flatten() for x in rows_to_sample(speculator, positions))
    requests, steps = (slots, speculator.temperature, speculator.seeds), speculator.sample_col[: len(slots)]
    with forward_context(speculator.vllm_config, len(slots)):
        # The noise of a draw is that of the position before it.
        tokens: Tensor = speculator.sample_draft(
            states.flatten(0, 1), drafted - 1, *requests, steps, speculator.draft_logits, num_steps=states.shape[1]
        )
    return tokens.view(states.shape[:2])


def _borrow(draft: LoadedDraft, lend: Lender) -> DFlashWeights:
    return DFlashWeights(**block_fields(draft, lend, partial(_sample, lend.platform.speculator)))


DFLASH = Family(DFlash, _borrow, round=BlockRound, comparison=BlockComparison)
