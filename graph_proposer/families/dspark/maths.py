"""DSpark: DFlash's block, with picks made in order, so that each knows the token before it.

draft[i] = argmax(lm_head(x[i]) + markov_w2(markov_w1[draft[i - 1]]))      the anchor comes before the first
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.round.observer import Observer
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.ranks import ALONE, RankGroup


@dataclass(frozen=True, kw_only=True)
class DSparkWeights(DFlashWeights):
    # Every rank holds both of these whole.
    markov_w1: Tensor  # [vocab, rank], by the target's ids
    markov_w2: Dense | Layer  # rank -> draft_vocab


class DSpark(DFlash[DSparkWeights]):
    def __init__(self, weights: DSparkWeights, operators: Operators, ranks: RankGroup = ALONE) -> None:
        # The output layer runs once, before the picks. So `pick` is given this rank's logits, and not a state.
        shard = weights.lm_head
        super().__init__(replace(weights, lm_head=shard._replace(layer=lambda logits: logits)), operators, ranks)
        self.weights = weights
        # A rank may have only padding.
        count = max(shard.size, 1)
        start = shard.start if shard.size else 0
        if weights.sample:  # stock's sampler computes the logits, so no copy of these layers would be read
            operators = Operators()
        self._logits = _outputs(shard.layer, 0, count, operators)
        self._bias = _outputs(weights.markov_w2, start, start + count, operators)

    def pick_block(self, x: Tensor, anchors: Tensor, positions: Tensor, observer: Observer) -> tuple[Tensor, Tensor]:
        """A draft is picked from its row and the previous token's embedding, side by side."""
        table = self.weights.markov_w1
        if self.weights.sample:
            drafts = self.weights.sample(x, anchors, positions)
            # A padded row may have drawn anything.
            previous = torch.cat([anchors, drafts[:, :-1]], 1).clamp(0, len(table) - 1)
            return drafts, torch.cat([x, F.embedding(previous, table)], -1)

        tokens = [anchors]
        embedded = []
        logits_by_step = self._logits(x.transpose(0, 1).contiguous())  # [k, num_reqs, vocab]: each step is contiguous
        for step, logits in enumerate(logits_by_step):
            embedded.append(F.embedding(tokens[-1], table))
            drafts = self.pick(logits[:, None] + self._bias(embedded[-1]))
            tokens.append(observer.picked(drafts, step))
        return torch.cat(tokens[1:], 1), torch.cat([x, torch.cat(embedded, 1)], -1)


def _outputs(layer: Dense | Layer, start: int, stop: int, operators: Operators) -> Layer:
    """Returns a layer that gives only the outputs from `start` to `stop`."""
    if isinstance(layer, Dense):
        return operators.linear(layer.rows(start, stop))
    return lambda x: layer(x)[..., start:stop]
