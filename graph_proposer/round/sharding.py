"""The layers that tensor parallelism splits across ranks. Their only collective is a sum."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.operators.portable import Dense, Layer, MaxLayer, Operators
from graph_proposer.round.ranks import RankGroup


class VocabShard(NamedTuple):
    """This rank's part of an embedding or an output layer: `size` tokens from `start` on, then padding."""

    layer: Dense | Layer
    start: int
    size: int
    total: int | None = None  # the number of tokens on all ranks, if that is not `size`


def column_parallel(layer: Dense | Layer, operators: Operators) -> Layer:
    return operators.linear(layer) if isinstance(layer, Dense) else layer


def row_parallel(layer: Dense | Layer, operators: Operators, ranks: RankGroup) -> Layer:
    """Returns a layer whose input is split across the ranks. A layer that is already a callable does its own sum."""
    if not isinstance(layer, Dense):
        return layer
    local = operators.linear(layer if ranks.rank == 0 else Dense(layer.weight))  # the bias counts once
    return lambda x: ranks.sum(local(x))


def embedding(shard: VocabShard, operators: Operators, ranks: RankGroup) -> Layer:
    table = shard.layer
    if not isinstance(table, Dense):
        return table
    if ranks.size == 1:
        return lambda tokens: F.embedding(tokens, table.weight)
    return lambda tokens: ranks.sum(operators.embed_shard(tokens, table.weight, shard.start, shard.size))


def greedy_pick(
    shard: VocabShard, linear_max: Callable[[Dense], MaxLayer], operators: Operators, ranks: RankGroup
) -> Layer:
    """Returns a function from states [num_reqs, 1, hidden] to the best draft id [num_reqs, 1] of all ranks."""
    layer = shard.layer
    count = max(shard.size, 1)  # a tiny vocabulary can leave a rank only padding
    best = linear_max(layer.rows(0, count)) if isinstance(layer, Dense) else _max_of(layer, count)
    if ranks.size == 1:
        return lambda x: best(x)[1]

    def pick(x: Tensor) -> Tensor:
        score, index = best(x)
        score = score if shard.size else torch.full_like(score, torch.finfo(score.dtype).min)
        return operators.best_of_ranks(ranks, score, index, shard.start, (shard.total or shard.size) - 1)

    return pick


def _max_of(layer: Layer, count: int) -> MaxLayer:
    return lambda x: layer(x)[..., :count].max(-1)
