"""Borrows the cache that vLLM allocated, and its tensor-parallel group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from graph_proposer.draft.eagle3 import Eagle3Weights
from graph_proposer.draft.sharding import Ranks
from graph_proposer.serving.families import EAGLE3
from graph_proposer.serving.lender import is_unquantized as is_unquantized


def tensor_parallel_ranks() -> Ranks:
    group = get_tp_group()
    return Ranks() if group.world_size == 1 else Ranks(group.rank_in_group, group.world_size, group.all_reduce)


def on_any_rank(condition: bool) -> bool:
    group = get_tp_group()
    if group.world_size == 1:
        return condition
    votes = torch.tensor([int(condition)], device="cpu")  # over the host's group: the device may have no stream left
    torch.distributed.all_reduce(votes, group=group.cpu_group)
    return bool(votes)


def borrow_eagle3(model: Any, is_plain: Callable[[Any], bool] = is_unquantized) -> Eagle3Weights:
    weights: Eagle3Weights = EAGLE3.weights(model, is_plain)
    return weights


def split_cache(attention: Any) -> tuple[Tensor, Tensor] | None:
    """Views [blocks, block_size, kv_heads, dim] of a layer's keys and values, or None for an unknown layout."""
    cache = attention.kv_cache
    # vLLM's logical order is [blocks, kv_heads, block_size, key | value], whatever strides the backend chose.
    expected = attention.num_kv_heads, 2 * attention.head_size
    if not isinstance(cache, Tensor) or cache.dim() != 4 or cache.shape[1::2] != expected:
        return None
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    return keys, values


class Pages:
    """The draft's block table, in the blocks that its cache is viewed in.

    Beside a hybrid target the scheduler's blocks are large, and a backend may view each as several smaller ones.
    """

    def __init__(self, block_tables: Any, group: Any, block_size: int) -> None:
        self._table: Tensor = block_tables.input_block_tables[group.kv_cache_group_id]
        self._group, scheduled = group, block_tables.block_sizes[group.kv_cache_group_id]
        self._is_split = block_size != scheduled
        # With a stride, other layers' pages lie between scheduled blocks, and vLLM's slots would not fit the view.
        self.is_known = not self._is_split or (block_size == group.kernel_block_size and not group.kernel_block_stride)
        self.max_blocks = self._table.shape[1] * scheduled // block_size

    def table(self, num_reqs: int) -> Tensor:
        table: Tensor = self._table[:num_reqs]
        return self._group.map_to_kernel_block_table(table) if self._is_split else table
