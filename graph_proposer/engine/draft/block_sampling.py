"""Stock's own samplers of a whole block of drafts, so that their noise and stored logits are what the verifier expects.

Each takes states [num_reqs, k, hidden], and the anchors and their positions [num_reqs, 1].
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from graph_proposer.engine.draft.context import forward_context, tensor_of
from graph_proposer.engine.patches import Patch
from graph_proposer.families.view import BlockSampler
from graph_proposer.round.derived import Derived


def block_sampler(speculator: Any, derived: Derived) -> BlockSampler:
    if not isinstance(speculator, Patch.MARKOV_CHAIN.resolve_owner()):
        return partial(_sample_at_once, speculator)
    if Patch.SCATTER_INDEX.get(speculator) is not None:
        derived.follow(partial(_map_vocabulary, speculator))
    return partial(_sample_in_order, speculator)


def _sample_at_once(speculator: Any, states: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
    slots, drafted_positions = _slots_and_positions(speculator, positions)
    with forward_context(speculator.vllm_config, slots.numel()):
        tokens: Tensor = speculator.sample_draft(
            states.flatten(0, 1),
            drafted_positions.flatten() - 1,  # the noise of a draw is that of the position before it
            slots.flatten(),
            speculator.temperature,
            speculator.seeds,
            speculator.sample_col[: slots.numel()],
            speculator.draft_logits,
            num_steps=states.shape[1],
        )
    return tokens.view(states.shape[:2])


def _sample_in_order(speculator: Any, states: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
    """Each draw depends on the token before it."""
    rows = states.flatten(0, 1)
    drafts = anchors.new_empty(states.shape[:2])
    slots, drafted_positions = _slots_and_positions(speculator, positions)
    with forward_context(speculator.vllm_config, len(rows)):
        logits = speculator.model.compute_draft_logits(rows).view(*drafts.shape, -1)
        confidences = Patch.MARKOV_CHAIN.get(speculator)(logits, rows, anchors[:, 0], slots, drafted_positions, drafts)
    if confidences is not None:  # the draft has a confidence head, and verification is adaptive
        Patch.CONFIDENCES.get(speculator)[: len(drafts), : drafts.shape[1]] = confidences
    return drafts


def _slots_and_positions(speculator: Any, anchor_positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each draft's request slot and its own position, both [num_reqs, k]. Padded rows have slot -1."""
    k = speculator.num_speculative_steps
    slots = speculator.idx_mapping[: len(anchor_positions), None].expand(-1, k).contiguous()
    return slots, anchor_positions.long() + speculator.sample_col[:k] + 1


def _map_vocabulary(speculator: Any) -> None:
    """Stock's sampler spreads a reduced vocabulary over the target's, by columns that it works out only as it loads."""
    d2t = tensor_of(speculator.model.draft_id_to_target_id)
    Patch.SCATTER_INDEX.get(speculator).copy_(d2t + torch.arange(len(d2t), device=d2t.device))
    Patch.SCATTER_BUFFER.get(speculator).fill_(-torch.inf)  # the old columns would keep their last logits
