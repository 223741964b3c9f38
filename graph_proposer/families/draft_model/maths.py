"""A stand-alone draft: an ordinary language model. It takes nothing from the target but the tokens."""

from torch import Tensor

from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights


class DraftModel(Head[HeadWeights]):
    shift = 0

    def enter(self, tokens: Tensor, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.layers[0].before_attention(self._embed(tokens))
