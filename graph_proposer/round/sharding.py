"""The layers that tensor parallelism splits across ranks. Their only collective is a sum."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.operators.portable import Dense, IdRange, Layer, MaxLayer, Operators
from graph_proposer.round.ranks import RankGroup


class VocabShard(NamedTuple):
    """This rank's part of an embedding or an output layer: `size` tokens from `start` on, then padding."""

    layer: Dense | Layer
    start: int
    size: int
    total: int | None = None  # the number of tokens on all ranks, if that is not `size`


class Pick(Protocol):
    def __call__(self, x: Tensor, target_ids: Tensor | None = None) -> Tensor:
        """Returns the best draft id [num_reqs, 1] of all ranks for states [num_reqs, 1, hidden], or its target id."""


def column_parallel(layer: Dense | Layer, operators: Operators) -> Layer:
    return operators.linear(layer) if isinstance(layer, Dense) else layer


def row_parallel(layer: Dense | Layer, operators: Operators, ranks: RankGroup) -> Layer:
    """Returns a layer whose input is split across the ranks. A layer that is already a callable does its own sum."""
    if not isinstance(layer, Dense):
        return layer
    local = operators.linear(layer if ranks.rank == 0 else Dense(layer.weight))  # the bias counts once
    return lambda x: operators.sum(ranks, local(x))


def embedding(shard: VocabShard, operators: Operators, ranks: RankGroup) -> Layer:
    table = shard.layer
    if not isinstance(table, Dense):
        return table
    if ranks.size == 1:
        return lambda tokens: F.embedding(tokens, table.weight)
    return lambda tokens: operators.sum(ranks, operators.embed_shard(tokens, table.weight, shard.start, shard.size))


def greedy_pick(
    shard: VocabShard, linear_max: Callable[[Dense], MaxLayer], operators: Operators, ranks: RankGroup
) -> Pick:
    ids = IdRange(shard.start, shard.size, shard.total or shard.size)
    layer = shard.layer
    if isinstance(layer, Dense):
        layer = layer.rows(0, max(shard.size, 1))  # a tiny vocabulary can leave a rank only padding
        if not (operators.scans_logits and operators.picks_greedily):
            best = linear_max(layer)
            return lambda x, target_ids=None: operators.best_of_ranks(ranks, *best(x), ids, target_ids)
    logits = column_parallel(layer, operators)
    return lambda x, target_ids=None: operators.best_of_logits(ranks, logits(x), ids, target_ids)
