"""Multi-token prediction: one more layer of the target's own kind, shipped in its checkpoint.

x = layer(fc([norm(embed(t)), norm(h)]))     h is the target's state at p, and t the token at p + 1
argmax(lm_head(norm(x)))                     norm(x) is the next step's h
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.sharding import column_parallel
from graph_proposer.round.weights import HeadWeights


@dataclass(frozen=True, kw_only=True)
class MtpWeights(HeadWeights):
    fc: Dense | Layer
    embedding_norm: Tensor
    hidden_norm: Tensor
    hidden_first: bool = False  # the order of fc's input
    blank_first_token: bool = False  # position 0 gets zeros for its embedding


class Mtp(Head[MtpWeights]):
    def __init__(self, weights: MtpWeights, operators: Operators, ranks: RankGroup = ALONE) -> None:
        super().__init__(weights, operators, ranks)
        self._fc = column_parallel(weights.fc, operators)

    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers[0].before_attention(self._fc(self._joined(tokens, hidden, positions)))

    def _joined(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        weights = self.weights
        right = hidden, weights.hidden_norm
        if not (weights.blank_first_token or weights.hidden_first):
            return self._beside_embedding(tokens, weights.embedding_norm, right)
        embedded = self._embed(tokens)
        if weights.blank_first_token:
            embedded = torch.where(positions[..., None] > 0, embedded, 0)
        left = embedded, weights.embedding_norm
        if weights.hidden_first:
            left, right = right, left
        return self.operators.joined_norms(left, right, weights.eps)
