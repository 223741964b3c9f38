"""EAGLE-3: decoder layers over three of the target's hidden states, with a vocabulary of its own.

h = fc([low, middle, high])                      the target's states at position p
x = h + attention([norm(embed(t)), norm(h)])     t is the token at p + 1
x = x + mlp(norm(x))                             any later layers are ordinary ones
i = argmax(lm_head(norm(x)))                     the draft for p + 2 is i + d2t[i], and x is the next step's h
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.ranks import ALONE, RankGroup
from graph_proposer.round.sharding import column_parallel
from graph_proposer.round.weights import HeadWeights


@dataclass(frozen=True, kw_only=True)
class Eagle3Weights(HeadWeights):
    fc: Dense | Layer | None  # None if the head takes the target's last state as it is
    hidden_norm: Tensor
    norm: Tensor

    # Variants, under the names of their config keys.
    norm_before_fc: Tensor | None = None
    fc_norm: Sequence[Tensor] = ()
    norm_before_residual: bool = False
    norm_output: bool = False


class Eagle3(Head[Eagle3Weights]):
    def __init__(self, weights: Eagle3Weights, operators: Operators, ranks: RankGroup = ALONE) -> None:
        super().__init__(weights, operators, ranks)
        if (norm := weights.layers[0].input_layernorm) is None:
            raise ValueError("EAGLE-3's first layer needs its input_layernorm, for the embedding.")
        self.feeds_back_normed = weights.norm_output
        self._embedding_norm = norm
        self._fc = None if weights.fc is None else column_parallel(weights.fc, operators)

    def combine(self, states: Tensor) -> Tensor:
        weights = self.weights
        if weights.norm_before_fc is not None:
            states = self._norm(states, weights.norm_before_fc)
        if weights.fc_norm:
            parts = zip(states.chunk(len(weights.fc_norm), -1), weights.fc_norm, strict=True)
            states = torch.cat([self._norm(part, weight) for part, weight in parts], -1)
        return states if self._fc is None else self._fc(states)

    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.weights
        x = self._beside_embedding(tokens, self._embedding_norm, (hidden, weights.hidden_norm))
        residual = x[..., -hidden.shape[-1] :] if weights.norm_before_residual else hidden
        return x, residual
