"""From a layer's input to its rotated queries, keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.rotary import Angles, HeadNorm, Qkv
from graph_proposer.round.weights import HeadWeights, LayerWeights

# Up to about this many rows, an accelerator spends a product reading the weights, so further rows cost nothing.
MEMORY_BOUND_ROWS = 128


def every_row(x: Tensor) -> Tensor:
    return x


class Projected(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    gate: Tensor | None  # has the query's shape, and scales the attention's output


class Projection:
    """Inputs are [num_reqs, length, width], positions [num_reqs, length], results [num_reqs, length, heads, dim]."""

    def __init__(self, weights: LayerWeights, head: HeadWeights, operators: Operators) -> None:
        self.rotary = operators.rotary(head.cos_sin, head.interleaved_rotary)
        self._dim = head.head_dim or head.cos_sin.shape[1]
        self._gated = head.gated_attention
        self._q_norm = HeadNorm(weights.q_norm, head.eps, operators.rms_norm)
        self._k_norm = HeadNorm(weights.k_norm, head.eps, operators.rms_norm)
        self._query_width = width = head.num_heads * self._dim * (2 if self._gated else 1)
        # Most positions are never a query, and queries take most of the weights. So a plain matrix is split in two.
        qkv = weights.qkv_proj
        self._joined: Layer | None
        if isinstance(qkv, Dense):
            self._query = operators.linear(qkv.rows(0, width))
            self._keys_values = operators.linear(qkv.rows(width))
            self._joined = operators.linear(qkv) if operators.joins_qkv else None
        else:
            self._joined = qkv
            self._keys_values = lambda x: qkv(x)[..., width:]
        self._can_split = isinstance(qkv, Dense)

    def keys_values(self, x: Tensor, at: Angles) -> tuple[Tensor, Tensor]:
        keys, values = map(self._by_head, self._keys_values(x).chunk(2, -1))
        return self.rotary.without_queries(keys, values, at, self._k_norm)

    def project(self, x: Tensor, at: Angles, query_rows: Layer, query_at: Angles) -> Projected:
        """Returns the keys and values of every row, and the queries of the rows that `query_rows` selects."""
        wastes_work = query_rows is not every_row and x.shape[:2].numel() > MEMORY_BOUND_ROWS
        if self._joined is None or (self._can_split and wastes_work):
            query = self._query(query_rows(x))
            keys_values = self._keys_values(x)
        else:
            joined = self._joined(x)
            query = query_rows(joined)[..., : self._query_width]
            keys_values = joined[..., self._query_width :]
        gate = None
        if self._gated:
            query, gate = torch.unflatten(query, -1, (-1, 2 * self._dim)).chunk(2, -1)
        else:
            query = self._by_head(query)
        keys, values = map(self._by_head, keys_values.chunk(2, -1))
        raw = Qkv(query, keys, values)
        return Projected(*self.rotary.norm_and_rotate(raw, query_at, at, self._q_norm, self._k_norm), gate)

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self._dim))
