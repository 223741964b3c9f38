"""From a layer's input to its rotated queries, keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.draft.operators import Dense, Layer, Operators
from graph_proposer.draft.rotary import Angles, Rotary


def every_row(x: Tensor) -> Tensor:
    return x


class Projected(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    gate: Tensor | None  # the query's shape; scales the attention's output


class Projection:
    """Inputs are [num_reqs, length, width], positions [num_reqs, length], results [num_reqs, length, heads, dim]."""

    def __init__(
        self,
        qkv: Dense | Layer,
        num_heads: int,
        cos_sin: Tensor,
        operators: Operators,
        *,
        head_dim: int | None = None,
        interleaved: bool = False,
        gated: bool = False,
        q_norm: Layer = lambda x: x,
        k_norm: Layer = lambda x: x,
    ) -> None:
        self.rotary = Rotary(cos_sin, interleaved, operators)
        self._dim, self._gated = head_dim or cos_sin.shape[1], gated
        self._q_norm, self._k_norm = q_norm, k_norm
        self._query_width = num_heads * self._dim * (2 if gated else 1)
        # Most positions are never a query, and queries are most of the weights: split them off where the format allows.
        self._query: Layer | None = None
        if isinstance(qkv, Dense):
            self._query = operators.linear(qkv.rows(0, self._query_width))
            self._rest = operators.linear(qkv.rows(self._query_width))
        else:
            self._rest = qkv

    def keys_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self._rest(x), self.rotary.angles(positions))

    def project(self, x: Tensor, angles: Angles, query_rows: Layer) -> Projected:
        """The queries of the rows that `query_rows` selects, and the keys and values of all."""
        rest, gate = self._rest(x), None
        query = query_rows(rest)[..., : self._query_width] if self._query is None else self._query(query_rows(x))
        if self._gated:
            query, gate = torch.unflatten(query, -1, (-1, 2 * self._dim)).chunk(2, -1)
        else:
            query = self._by_head(query)
        return Projected(
            self.rotary.rotate(self._q_norm(query), angles.of(query_rows)), *self._split(rest, angles), gate
        )

    def _split(self, rest: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        key, value = (rest[..., self._query_width :] if self._query is None else rest).chunk(2, -1)
        return self.rotary.rotate(self._k_norm(self._by_head(key)), angles), self._by_head(value)

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self._dim))
