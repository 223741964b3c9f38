"""EAGLE: decoder layers over the target's last state, between the target's own embedding and output layer.

x = layers(fc([embed(t), h]))     h is the target's state at p, and t the token at p + 1
argmax(lm_head(x))                there is no norm before the first layer or after the last; x is the next step's h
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
class EagleWeights(HeadWeights):
    fc: Dense | Layer


class Eagle(Head[EagleWeights]):
    def __init__(self, weights: EagleWeights, operators: Operators, ranks: RankGroup = ALONE) -> None:
        super().__init__(weights, operators, ranks)
        self._fc = column_parallel(weights.fc, operators)

    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers[0].before_attention(self._fc(torch.cat([self._embed(tokens), hidden], -1)))
