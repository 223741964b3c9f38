"""Rotary position embedding, from a table that the owner computed: its base and scaling are not our concern."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.draft.operators import Layer, Operators


class Angles(NamedTuple):
    cos: Tensor  # [num_reqs, length, 1, rotary_dim], as is `sin`
    sin: Tensor

    def of(self, rows: Layer) -> "Angles":
        return Angles(rows(self.cos), rows(self.sin))


class Rotary(NamedTuple):
    cos_sin: Tensor  # [positions, rotary_dim]: cosines, then sines
    interleaved: bool  # a dimension turns with its neighbour, not with the one half a rotary_dim away
    operators: Operators

    def angles(self, positions: Tensor) -> Angles:
        # A request at the length limit drafts past the table. The scheduler drops those drafts.
        halves = self.cos_sin[positions.clamp(max=len(self.cos_sin) - 1)][:, :, None].chunk(2, -1)
        if self.interleaved:
            return Angles(*(torch.stack([half, half], -1).flatten(-2) for half in halves))
        return Angles(*(torch.cat([half, half], -1) for half in halves))

    def rotate(self, x: Tensor, angles: Angles) -> Tensor:
        """x is [num_reqs, length, heads, dim]. Dimensions past the table's width stay as they are."""
        width = self.cos_sin.shape[1]
        if width < x.shape[-1]:
            return torch.cat([self.rotate(x[..., :width], angles), x[..., width:]], -1)
        if not self.interleaved:
            return self.operators.rotary(x, *angles)
        even, odd = torch.unflatten(x, -1, (-1, 2)).chunk(2, -1)
        return x * angles.cos + torch.cat([-odd, even], -1).flatten(-2) * angles.sin
