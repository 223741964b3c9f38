"""From a layer's input to its rotated queries, keys and values."""

import torch
from torch import Tensor

from graph_proposer.draft.operators import Dense, Layer, Operators


class Projection:
    """Inputs are [num_reqs, length, width], positions [num_reqs, length], results [num_reqs, length, heads, dim]."""

    def __init__(self, qkv: Dense | Layer, num_heads: int, cos_sin: Tensor, operators: Operators) -> None:
        self._cos_sin = cos_sin  # [positions, dim]: half a head of cosines, then half of sines
        self._operators = operators
        self._dim = cos_sin.shape[1]
        self._query_width = num_heads * self._dim
        # Most positions are never a query, and queries are most of the weights: split them off where the format allows.
        self._query: Layer | None = None
        if isinstance(qkv, Dense):
            self._query = operators.linear(qkv.rows(0, self._query_width))
            self._rest = operators.linear(qkv.rows(self._query_width))
        else:
            self._rest = qkv

    def keys_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._split(self._rest(x), positions)

    def __call__(self, x: Tensor, positions: Tensor, query_row: Layer = lambda x: x) -> tuple[Tensor, Tensor, Tensor]:
        """The query of the one row that `query_row` selects, and the keys and values of all."""
        rest = self._rest(x)
        query = query_row(rest)[..., : self._query_width] if self._query is None else self._query(query_row(x))
        return self._rotate(query, query_row(positions)), *self._split(rest, positions)

    def _split(self, rest: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        key, value = (rest[..., self._query_width :] if self._query is None else rest).chunk(2, -1)
        return self._rotate(key, positions), value.unflatten(-1, (-1, self._dim))

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        # A request at the length limit drafts past the table. The scheduler drops those drafts.
        cos, sin = self._cos_sin[positions.clamp(max=len(self._cos_sin) - 1)][:, :, None].chunk(2, -1)
        heads = x.unflatten(-1, (-1, self._dim))
        return self._operators.rotary(heads, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))
