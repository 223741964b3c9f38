"""Attention over the tail: the positions of this round, which are not in the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.attention.reader import HIDDEN, Attended


def group_heads(x: Tensor, kv_heads: int) -> Tensor:
    """[num_reqs, query_len, heads, dim] -> [num_reqs, kv_heads, query_len * group, dim], so no KV head is repeated."""
    return torch.unflatten(x, 2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)


def ungroup_heads(x: Tensor, query_len: int) -> Tensor:
    return torch.unflatten(x, 2, (query_len, -1)).transpose(1, 2).flatten(2, 3)


class Tail(NamedTuple):
    keys: Tensor  # [num_reqs, length, kv_heads, dim]
    values: Tensor  # [num_reqs, length, kv_heads, dim]; zero where hidden
    visible: Tensor  # [num_reqs, length] bool

    @staticmethod
    def of_fresh(keys: Tensor, values: Tensor, visible: Tensor) -> "Tail":
        # A rejected or padded row may hold anything, and a weight of zero does not cancel NaN.
        return Tail(keys, torch.where(visible[:, :, None, None], values, 0), visible)

    def extended(self, key: Tensor, value: Tensor) -> "Tail":
        """With one drafted position more: [num_reqs, 1, kv_heads, dim]."""
        visible = torch.cat([self.visible, torch.ones_like(self.visible[:, :1])], 1)
        return Tail(torch.cat([self.keys, key], 1), torch.cat([self.values, value], 1), visible)

    def attend(self, query: Tensor, context: Attended) -> Tensor:
        """Attention over context and tail together. Queries are the tail's last visible row, or all of its rows.

        The context joins the tail's softmax as one more key, whose score is its `lse` and whose value is its `out`.
        """
        _, query_len, heads, dim = query.shape
        _, length, kv_heads, _ = self.keys.shape
        visible = self.visible[:, None, None]
        if query_len > 1:
            group, device = heads // kv_heads, query.device
            firsts = torch.arange(length, device=device) * group  # each position's first row among the grouped ones
            visible = visible & (firsts <= torch.arange(query_len * group, device=device)[:, None])
        scores = group_heads(query.float(), kv_heads) @ self.keys.float().permute(0, 2, 3, 1) * dim**-0.5
        scores = torch.where(visible, scores, HIDDEN)  # [num_reqs, kv_heads, query_len * group, length]
        weights = torch.cat([group_heads(context.lse[..., None], kv_heads), scores], -1).softmax(-1)
        merged = weights[..., :1] * group_heads(context.out.float(), kv_heads)
        merged = merged + weights[..., 1:] @ self.values.float().transpose(1, 2)
        return ungroup_heads(merged, query_len).to(query.dtype)
