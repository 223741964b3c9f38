"""The operators that a device may have its own kernels for. These are the portable ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.attention.reader import Context
from graph_proposer.round.attention.sliding import SlidingContext, SlidingWindow
from graph_proposer.round.attention.tail import PlainTail, Tail, TailShape
from graph_proposer.round.derived import Derived
from graph_proposer.round.fresh import Fresh, RoundInputs, unpack
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.rotary import Rotary

Layer = Callable[[Tensor], Tensor]
# Returns the largest of a layer's outputs, and the index of that output.
MaxLayer = Callable[[Tensor], tuple[Tensor, Tensor]]
Normed = tuple[Tensor, Tensor]  # an input, and the weight of its norm


class Dense(NamedTuple):
    """A linear layer's tensors, in a plain format that may be sliced."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None

    def rows(self, start: int, stop: int | None = None) -> "Dense":
        return Dense(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])


class IdRange(NamedTuple):
    """The `size` draft ids from `start` on, which one rank scores, of `total` on all ranks. It may have none."""

    start: int
    size: int
    total: int


class Operators:
    """One instance serves one draft."""

    is_quantized = False  # whether `linear` rounds the weights
    scans_logits = False  # whether `best_of_logits` is quicker than `linear_max` and then `best_of_ranks`
    picks_greedily = True  # otherwise the draft samples, and no copy of its output layer would be read
    joins_qkv = False  # whether to save a launch by one matmul for queries, keys and values, where that is free

    def __init__(self) -> None:
        self.derived = Derived()  # any copy of a weight is made through this, so that it follows a reload

    def linear(self, dense: Dense) -> Layer:
        """Returns the layer as a function. It is called once for each layer, at load, so it may repack the weights."""
        return partial(F.linear, weight=dense.weight, bias=dense.bias)

    def linear_max(self, dense: Dense) -> MaxLayer:
        """Returns the output layer as a function that gives only the best logit, so a kernel need not store all."""
        linear = self.linear(dense)
        return lambda x: linear(x).max(-1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns the normed sum of `x` and `residual`, and the sum itself."""
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def joined_norms(self, left: Normed, right: Normed, eps: float, left_rows: Tensor | None = None) -> Tensor:
        """Returns the two inputs side by side, each under its own norm. With `left_rows`, the left one is a table."""
        x, weight = left
        x = x if left_rows is None else F.embedding(left_rows, x)
        return torch.cat([self.rms_norm(x, weight, eps), self.rms_norm(*right, eps)], -1)

    def gated(self, x: Tensor, gate: Tensor) -> Tensor:
        """Both are [num_reqs, length, heads, dim]."""
        return x * gate.sigmoid()

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def rotary(self, table: Tensor, interleaved: bool) -> Rotary:
        return Rotary(table, interleaved)

    def tail(self, keys: Tensor, values: Tensor, shape: TailShape) -> Tail:
        """Returns one layer's tail, given its fresh keys and values."""
        return PlainTail.of_fresh(keys, values, shape)

    def sliding_context(self, context: Context, window: SlidingWindow, dropped: Tensor) -> SlidingContext:
        return SlidingContext(context, window, dropped)

    def unpack(self, inputs: RoundInputs, shift: int) -> Fresh:
        return unpack(inputs, shift)

    def sum(self, ranks: RankGroup, x: Tensor) -> Tensor:
        """Returns the sum over the ranks of a new, contiguous tensor, which it may overwrite."""
        return ranks.sum(x)

    def embed_shard(self, tokens: Tensor, table: Tensor, start: int, size: int) -> Tensor:
        """Returns the embeddings of the `size` tokens from `start` on, which `table` holds, and zeros for any other."""
        local = tokens - start
        mine = (local >= 0) & (local < size)
        return torch.where(mine[..., None], F.embedding(torch.where(mine, local, 0), table), 0)

    def best_of_ranks(
        self, ranks: RankGroup, score: Tensor, index: Tensor, ids: IdRange, target_ids: Tensor | None
    ) -> Tensor:
        """Returns the best [num_reqs, 1] of the ids `ids.start + index` that the ranks offer, or its target id."""
        if ranks.size > 1:
            score = score if ids.size else torch.full_like(score, torch.finfo(score.dtype).min)
            # While a graph warms up, vLLM's CUDA all-reduce returns uninitialized memory, so an id could be anything.
            index = ranks.best(score, index + ids.start).clamp(0, ids.total - 1)
        return index if target_ids is None else target_ids.index_select(0, index.flatten()).view_as(index)

    def best_of_logits(self, ranks: RankGroup, logits: Tensor, ids: IdRange, target_ids: Tensor | None) -> Tensor:
        """Returns what `best_of_ranks` does, given this rank's logits [num_reqs, 1, width], which may be padded."""
        score, index = logits[..., : max(ids.size, 1)].max(-1)
        return self.best_of_ranks(ranks, score, index, ids, target_ids)
