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
        """Attention over context and tail together, for a query [num_reqs, 1, heads, dim].

        The context joins the tail's softmax as one more key, whose score is its `lse` and whose value is its `out`.
        """
        num_reqs, _, _, dim = query.shape
        grouped = (num_reqs, self.keys.shape[2], -1)  # [num_reqs, kv_heads, group]
        scores = query.float().reshape(*grouped, dim) @ self.keys.float().permute(0, 2, 3, 1) * dim**-0.5
        scores = torch.where(self.visible[:, None, None], scores, HIDDEN)
        weights = torch.cat([context.lse.reshape(*grouped, 1), scores], -1).softmax(-1)
        merged = weights[..., :1] * context.out.float().reshape(*grouped, dim)
        merged = merged + weights[..., 1:] @ self.values.float().transpose(1, 2)
        return merged.reshape(query.shape).to(query.dtype)
