"""Rotary position embedding, from vLLM's own table. The table already holds the model's base and scaling."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Angles(NamedTuple):
    positions: Tensor  # [..., length]
    # Cosines and sines, each [..., length, 1, rotary_dim]. Empty for a kernel that looks them up itself.
    cos_sin: tuple[Tensor, ...] = ()

    def of_step(self, step: int) -> "Angles":
        return Angles(self.positions[step], tuple(part[step] for part in self.cos_sin))


class HeadNorm(NamedTuple):
    """The norm that some layers apply to each head's query or key before it is rotated."""

    weight: Tensor | None  # [head_dim], or None if there is no such norm
    eps: float
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.weight is None else self.rms_norm(x, self.weight, self.eps)


class Qkv(NamedTuple):
    query: Tensor  # [num_reqs, query_len, heads, dim]
    keys: Tensor  # [num_reqs, length, kv_heads, dim], as is `values`
    values: Tensor


class Rotary:
    def __init__(self, table: Tensor, interleaved: bool) -> None:
        self.table = table  # [positions, rotary_dim]: cosines, then sines
        self._interleaved = interleaved  # a dimension turns with its neighbour, not with the one half a table away

    def angles(self, positions: Tensor) -> Angles:
        """Returns what `norm_and_rotate` needs for these positions. All layers can share the result."""
        return Angles(positions, self.look_up(positions))

    def norm_and_rotate(self, raw: Qkv, query_at: Angles, keys_at: Angles, q_norm: HeadNorm, k_norm: HeadNorm) -> Qkv:
        query = self.rotate(q_norm(raw.query), *query_at.cos_sin)
        keys = self.rotate(k_norm(raw.keys), *keys_at.cos_sin)
        return Qkv(query, keys, raw.values)

    def without_queries(self, keys: Tensor, values: Tensor, at: Angles, norm: HeadNorm) -> tuple[Tensor, Tensor]:
        """Does what `norm_and_rotate` does, for positions that only give their keys and values."""
        return self.rotate(norm(keys), *at.cos_sin), values

    def look_up(self, positions: Tensor) -> tuple[Tensor, ...]:
        # A request at the length limit drafts past the table. The scheduler drops those drafts.
        halves = self.table[positions.clamp(max=len(self.table) - 1)].unsqueeze(-2).chunk(2, -1)
        if self._interleaved:
            return tuple(torch.stack([half, half], -1).flatten(-2) for half in halves)
        return tuple(torch.cat([half, half], -1) for half in halves)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Returns `x` [num_reqs, length, heads, dim] rotated. Dimensions past the table's width stay as they are."""
        width = self.table.shape[1]
        if width < x.shape[-1]:
            return torch.cat([self.rotate(x[..., :width], cos, sin), x[..., width:]], -1)
        if not self._interleaved:
            return self._rotate_halves(x, cos, sin)
        even, odd = torch.unflatten(x, -1, (-1, 2)).chunk(2, -1)
        return x * cos + torch.cat([-odd, even], -1).flatten(-2) * sin

    def _rotate_halves(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
