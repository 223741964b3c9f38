"""The maths that all families share. A family adds how a token and a hidden state enter the first layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from graph_proposer.round.decoder_layer import DecoderLayer
from graph_proposer.round.observer import UNOBSERVED, Observer
from graph_proposer.round.operators.portable import Dense, MaxLayer, Normed, Operators
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.sharding import embedding, greedy_pick
from graph_proposer.round.weights import HeadWeights

WeightsT = TypeVar("WeightsT", bound=HeadWeights, covariant=True)
# Takes states [num_reqs, 1, hidden], the position [num_reqs, 1] of the token that led to them, and the step's number.
# Returns drafts [num_reqs, 1].
Sampler = Callable[[Tensor, Tensor, int], Tensor]


class Head(ABC, Generic[WeightsT]):
    """A draft's maths, in the pieces that a round calls. Activations are [num_reqs, length, width]."""

    # Position p of the draft holds the token at p + shift, which EAGLE pairs with the target's state at p.
    shift: ClassVar[int] = 1
    # Whether the next step takes the output of the final norm, or else the input of that norm.
    feeds_back_normed = True

    def __init__(self, weights: WeightsT, operators: Operators, ranks: RankGroup = ALONE) -> None:
        self.weights = weights
        self.operators = operators
        self.layers = [DecoderLayer(index, weights, operators, ranks) for index in range(len(weights.layers))]
        self.sampler: Sampler | None = None  # replaces the greedy pick. Set it before any capture
        self._embed = embedding(weights.embed_tokens, operators, ranks)
        table = weights.embed_tokens.layer
        self._whole_table = table.weight if isinstance(table, Dense) and ranks.size == 1 else None
        self._best = greedy_pick(weights.lm_head, self._output_layer, operators, ranks)
        self._target_ids: Tensor | None = None  # [draft_vocab]
        if (d2t := weights.d2t) is not None:
            self._target_ids = operators.derived.copy(lambda: d2t + torch.arange(len(d2t), device=d2t.device))

    def combine(self, states: Tensor) -> Tensor:
        """Returns the first step's hidden state, given the target's states."""
        return states

    @abstractmethod
    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the input of the first layer's attention, and the residual."""

    def leave(self, x: Tensor, residual: Tensor, observer: Observer = UNOBSERVED) -> tuple[Tensor, Tensor]:
        """Returns the input of `pick` and the next step's hidden state, given the last layer's output."""
        weights = self.weights
        if weights.norm is None:
            normed = total = x + residual
        else:
            normed, total = observer.rounded(self.operators.add_rms_norm(x, residual, weights.norm, weights.eps))
        hidden = normed if self.feeds_back_normed else total
        observer.note(("the next step's input", len(self.layers) - 1), hidden)
        return normed, hidden

    def pick(self, x: Tensor) -> Tensor:
        """Returns the best token, in the target's vocabulary. Mapping one id is cheaper than scattering all logits."""
        return self._best(x, self._target_ids)

    def _beside_embedding(self, tokens: Tensor, embedding_norm: Tensor, other: Normed) -> Tensor:
        """Returns the tokens' normed embeddings, and beside them `other` under its norm."""
        eps = self.weights.eps
        if self._whole_table is None:
            return self.operators.joined_norms((self._embed(tokens), embedding_norm), other, eps)
        return self.operators.joined_norms((self._whole_table, embedding_norm), other, eps, left_rows=tokens)

    def _output_layer(self, dense: Dense) -> MaxLayer:
        return (self.operators if self.operators.picks_greedily else Operators()).linear_max(dense)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.operators.rms_norm(x, weight, self.weights.eps)
