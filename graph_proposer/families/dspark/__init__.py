"""DSpark drafts with Qwen3's layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from graph_proposer.families.dspark.maths import DSpark, DSparkWeights
from graph_proposer.round.operators.portable import Dense, Layer
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.selfcheck.block import BlockComparison
from graph_proposer.families.dflash import block_fields, rows_to_sample
from graph_proposer.engine.draft.module import Family, LoadedDraft
from graph_proposer.engine.draft.view import Lender, forward_context, tensor_of


def _sample(speculator: Any, states: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
    """Stock's own chain of draws, so that its noise and what it stores are what the verifier expects."""
    rows, drafts = states.flatten(0, 1), anchors.new_empty(states.shape[:2])
    with forward_context(speculator.vllm_config, len(rows)):
        logits = speculator.model.compute_draft_logits(rows).view(*drafts.shape, -1)
        speculator._sample_markov_chain(logits, rows, anchors[:, 0], *rows_to_sample(speculator, positions), drafts)
    return drafts


def _logits_with_bias(model: Any, picked_from: Tensor) -> Tensor:
    """From a state and the previous token's Markov embedding side by side. `compute_logits` knows no such bias."""
    hidden, d2t = model.config.hidden_size, model.draft_id_to_target_id
    states, previous = picked_from[:, :hidden].contiguous(), picked_from[:, hidden:].contiguous()
    logits: Tensor = model.compute_draft_logits(states) + model.markov_bias(previous)
    if d2t is None:
        return logits
    whole = logits.new_full((len(logits), model.target_vocab_size), -torch.inf)
    return whole.index_copy_(1, torch.arange(len(d2t), device=d2t.device) + d2t, logits)


def _only(rows: Tensor, layer: Dense | Layer, lend: Lender) -> Dense | Layer:
    if isinstance(layer, Dense):
        return Dense(lend.derived.copy(lambda: layer.weight[rows]))
    return lambda x: layer(x)[..., rows]


def _map_vocabulary(speculator: Any) -> None:
    """Stock's sampler spreads a reduced vocabulary over the target's, by columns that it works out only as it loads."""
    d2t = tensor_of(speculator.model.draft_id_to_target_id)
    speculator._d2t_scatter_index.copy_(d2t + torch.arange(len(d2t), device=d2t.device))
    speculator._draft_scatter_buf.fill_(-torch.inf)  # the old columns would keep their last logits


def _borrow(draft: LoadedDraft, lend: Lender) -> DSparkWeights:
    model, markov, speculator = draft.model, draft.model.model.markov_head, lend.platform.speculator
    if speculator._d2t_scatter_index is not None:
        lend.derived.follow(partial(_map_vocabulary, speculator))
    w2 = lend.output(markov.markov_w2, draft.logits_processor.org_vocab_size).layer
    if speculator.shortlist:  # it takes rows out of the output layer, and the bias must lose the same
        w2 = _only(speculator.shortlist.layers[model.lm_head].rows, w2, lend)
    return DSparkWeights(
        **block_fields(draft, lend, partial(_sample, speculator)),
        markov_w1=tensor_of(markov.markov_w1.weight),
        markov_w2=w2,
    )


DSPARK = Family(DSpark, _borrow, round=BlockRound, comparison=BlockComparison, logits=_logits_with_bias)
