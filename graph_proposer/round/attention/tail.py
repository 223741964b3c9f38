"""Attention over the tail: the positions of this round, which are not in the cache."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graph_proposer.round.attention.reader import HIDDEN, Attended, softmax_scale

Matmul = Callable[[Tensor, Tensor], Tensor]


def group_heads(x: Tensor, kv_heads: int) -> Tensor:
    """Returns [num_reqs, query_len, heads, dim] as [num_reqs, kv_heads, query_len * group, dim].

    The queries that share a KV head are then together, so no keys or values have to be repeated.
    """
    return torch.unflatten(x, 2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)


def ungroup_heads(x: Tensor, query_len: int) -> Tensor:
    return torch.unflatten(x, 2, (query_len, -1)).transpose(1, 2).flatten(2, 3)


class TailShape(NamedTuple):
    """What the layers of a round have in common."""

    num_visible: Tensor  # [num_reqs] int32: how many fresh positions count. The others may hold NaN
    context_lens: Tensor  # [num_reqs] int32; where it is 0, the attention over the context may be NaN
    room: int  # the most drafted positions that the tail will hold


class Tail(Protocol):
    """The fresh positions, then the drafted ones. Keys and values are [num_reqs, length, kv_heads, dim]."""

    def extended(self, keys: Tensor, values: Tensor) -> "Tail":
        """Returns the tail with these drafted positions appended."""

    def attend(self, query: Tensor, context: Attended, causal_drafts: bool = False) -> Tensor:
        """Returns the attention over context and tail together, for queries [num_reqs, query_len, heads, dim].

        Before anything is drafted, several queries belong to the fresh positions, and are causal. Otherwise a query
        sees the whole tail. With `causal_drafts`, the queries belong to the newest positions, and are causal too.
        """


class PlainTail(NamedTuple):
    keys: Tensor
    values: Tensor  # zero where hidden
    visible: Tensor  # [num_reqs, length] bool
    has_context: Tensor  # [num_reqs, 1, 1, 1] bool
    has_drafts: bool = False
    matmul: Matmul = torch.matmul

    @staticmethod
    def of_fresh(keys: Tensor, values: Tensor, shape: TailShape, matmul: Matmul = torch.matmul) -> "PlainTail":
        visible = torch.arange(keys.shape[1], device=keys.device, dtype=torch.int32) < shape.num_visible[:, None]
        values = torch.where(visible[:, :, None, None], values, 0)  # a weight of zero does not cancel NaN
        return PlainTail(keys, values, visible, shape.context_lens[:, None, None, None] > 0, matmul=matmul)

    def extended(self, keys: Tensor, values: Tensor) -> "PlainTail":
        visible = torch.cat([self.visible, self.visible.new_ones(keys.shape[:2])], 1)
        keys, values = torch.cat([self.keys, keys], 1), torch.cat([self.values, values], 1)
        return self._replace(keys=keys, values=values, visible=visible, has_drafts=True)

    def attend(self, query: Tensor, context: Attended, causal_drafts: bool = False) -> Tensor:
        """The context joins the tail's softmax as one more key, whose score is its `lse` and whose value its `out`."""
        _, query_len, heads, dim = query.shape
        _, length, kv_heads, _ = self.keys.shape
        visible = self.visible[:, None, None]
        if query_len > 1 and (causal_drafts or not self.has_drafts):
            group = heads // kv_heads
            device = query.device
            # Each position's first row among the grouped ones. The queries are the last positions.
            firsts = torch.arange(query_len - length, query_len, device=device) * group
            visible = visible & (firsts <= torch.arange(query_len * group, device=device)[:, None])
        # [num_reqs, kv_heads, query_len * group, length]
        scores = self.matmul(group_heads(query.float(), kv_heads), self.keys.float().permute(0, 2, 3, 1))
        scores = torch.where(visible, scores * softmax_scale(dim), HIDDEN)
        lse = torch.where(self.has_context, group_heads(context.lse[..., None], kv_heads), HIDDEN)
        weights = torch.cat([lse, scores], -1).softmax(-1)
        merged = weights[..., :1] * torch.where(self.has_context, group_heads(context.out.float(), kv_heads), 0)
        merged = merged + self.matmul(weights[..., 1:], self.values.float().transpose(1, 2))
        return ungroup_heads(merged, query_len).to(query.dtype)
