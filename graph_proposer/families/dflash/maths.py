"""DFlash: Qwen3 layers that fill in a block of masked tokens, and see the text only through the target's states.

h = hidden_norm(fc(the target's states))      every layer makes its keys and values for position p from h at p
x = layers(embed([anchor, mask, mask, ...]))  the anchor is the token just sampled
drafts = argmax(lm_head(norm(x)))             of the masks' rows, or of all rows under `sample_from_anchor`
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from graph_proposer.families.view import BlockSampler
from graph_proposer.round.head import Head
from graph_proposer.round.observer import Observer
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.sharding import column_parallel
from graph_proposer.round.weights import HeadWeights


@dataclass(frozen=True, kw_only=True)
class DFlashWeights(HeadWeights):
    fc: Dense | Layer | None  # None if the draft takes one state of the target's as it is
    hidden_norm: Tensor
    mask_token_id: int
    causal: Sequence[bool]  # for each layer, whether a row of the block is blind to the later ones

    # Variants, under the names of their config keys.
    sample_from_anchor: bool = False
    mask_embedding: Tensor | None = None  # [hidden], in place of the mask token's
    attention_value_scale: float | None = None
    input_embedding_scale: float | None = None

    # Replaces the greedy pick. It takes the whole block, so that the output layer is read once.
    sample: BlockSampler | None = None


WeightsT = TypeVar("WeightsT", bound=DFlashWeights, covariant=True)


class DFlash(Head[WeightsT]):
    def __init__(self, weights: WeightsT, operators: Operators, ranks: RankGroup = ALONE) -> None:
        super().__init__(weights, operators, ranks)
        self._fc = None if weights.fc is None else column_parallel(weights.fc, operators)

    def combine(self, states: Tensor) -> Tensor:
        return self._norm(states if self._fc is None else self._fc(states), self.weights.hidden_norm)

    def block_tokens(self, anchors: Tensor, k: int) -> Tensor:
        """Returns each anchor [num_reqs, 1] and then k masks, or one fewer if the anchor's row gives a draft too."""
        masks = k - 1 if self.weights.sample_from_anchor else k
        if masks == 0:
            return anchors
        return torch.cat([anchors, anchors.new_full((len(anchors), masks), self.weights.mask_token_id)], 1)

    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights
        x = self._embed(tokens)
        if weights.mask_embedding is not None:
            x = torch.where(tokens[..., None] == weights.mask_token_id, weights.mask_embedding, x)
        if weights.input_embedding_scale is not None:
            x = x * weights.input_embedding_scale
        return self.layers[0].before_attention(x)

    def scale_values(self, values: Tensor) -> Tensor:
        factor = self.weights.attention_value_scale
        return values if factor is None else values * factor

    def pick_block(self, x: Tensor, anchors: Tensor, positions: Tensor, observer: Observer) -> tuple[Tensor, Tensor]:
        """Returns the drafts [num_reqs, k] of the rows `x` [num_reqs, k, hidden], and what each was picked from."""
        if self.weights.sample:
            return self.weights.sample(x, anchors, positions), x
        drafts = self.pick(x.flatten(0, 1)[:, None]).view(x.shape[:2])
        return observer.picked(drafts, first_step=0), x
