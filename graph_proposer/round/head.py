"""What the families share. They differ in how a token and a hidden state enter the layers, and in what leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from graph_proposer.round.decoder_layer import DecoderLayer
from graph_proposer.round.operators.portable import Dense, MaxLayer, Operators
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.sharding import embedding, greedy_pick
from graph_proposer.round.weights import HeadWeights

WeightsT = TypeVar("WeightsT", bound=HeadWeights, covariant=True)
# States [num_reqs, 1, hidden], the position [num_reqs, 1] of the token that led to them, the step -> [num_reqs, 1].
Sampler = Callable[[Tensor, Tensor, int], Tensor]


class Head(ABC, Generic[WeightsT]):
    """A draft's maths in the pieces that a round needs. Activations are [num_reqs, length, width]."""

    # Position p holds the token at p + shift. A head pairs it with the target's state at p.
    shift: ClassVar[int] = 1

    def __init__(self, weights: WeightsT, operators: Operators, ranks: RankGroup = ALONE) -> None:
        self.weights, self.operators = weights, operators
        self.layers = [DecoderLayer(layer, weights, operators, ranks) for layer in weights.layers]
        self.sampler: Sampler | None = None  # in place of the greedy pick; set it before any capture
        self._embed = embedding(weights.embed_tokens, operators, ranks)
        self._best = greedy_pick(weights.lm_head, self._output_layer, operators, ranks)
        self._target_ids: Tensor | None = None  # [draft_vocab]
        if (d2t := weights.d2t) is not None:
            self._target_ids = operators.derived.copy(lambda: d2t + torch.arange(len(d2t), device=d2t.device))

    def combine(self, states: Tensor) -> Tensor:
        """The target's states, as the first step's hidden state."""
        return states

    @abstractmethod
    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The input of the first layer's `qkv`, and its residual."""

    def leave(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """From the last layer's output: the input of `pick`, and the next step's hidden state."""
        norm = self.weights.norm
        x = x + residual if norm is None else self.operators.add_rms_norm(x, residual, norm, self.weights.eps)[0]
        return x, x

    def pick(self, x: Tensor) -> Tensor:
        """The best token, in the target's vocabulary. Mapping one id is cheaper than scattering all the logits."""
        draft_id, ids = self._best(x), self._target_ids
        return draft_id if ids is None else ids.index_select(0, draft_id.flatten()).view_as(draft_id)

    def _output_layer(self, dense: Dense) -> MaxLayer:
        return self.operators.linear_max(dense)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.operators.rms_norm(x, weight, self.weights.eps)
