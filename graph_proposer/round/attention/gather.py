"""The portable reader: gather each request's blocks, and mask them by the lengths on the device.

It runs anywhere and needs nothing from the host, at the price of copying the table's full width.
"""

import math
from functools import partial

import torch
from torch import Tensor

from graph_proposer.round.attention.reader import HIDDEN, Attended, Context, Read, Reader, softmax_scale
from graph_proposer.round.attention.tail import group_heads, ungroup_heads

GATHER_BUDGET_BYTES = 256 << 20


def gather_peak_bytes(num_reqs: int, positions: int, kv_width: int) -> int:
    """Returns the most memory that a read takes. It gathers at least one whole request, and scoring doubles that."""
    request = 2 * positions * kv_width * torch.float32.itemsize
    return 2 * max(request, min(num_reqs * request, GATHER_BUDGET_BYTES))


class GatherReader(Reader):
    masks_windows = True

    def __init__(self, keys: Tensor, values: Tensor, budget_bytes: int = GATHER_BUDGET_BYTES) -> None:
        self.keys, self.values = keys, values
        self.block_size = keys.shape[1]
        self._budget_blocks = budget_bytes // (2 * keys[0].numel() * torch.float32.itemsize)

    def open(self, context: Context) -> Read:
        table, lengths, first_visible = context.block_table, context.lengths, context.first_visible
        if table.numel() * context.num_layers <= self._budget_blocks:
            return partial(_attend, *self._gather(table, lengths, first_visible), first_visible)

        def read_in_parts(query: Tensor) -> Attended:
            size = max(1, self._budget_blocks // table.shape[1])  # requests at a time
            results = []
            for start in range(0, len(table), size):
                rows = slice(start, start + size)
                first = None if first_visible is None else first_visible[rows]
                results.append(_attend(*self._gather(table[rows], lengths[rows], first), first, query[rows]))
            return Attended(torch.cat([part.out for part in results]), torch.cat([part.lse for part in results]))

        return read_in_parts

    def portable(self) -> Reader:
        return self if type(self).open is GatherReader.open else GatherReader(self.keys, self.values)

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        slots = slots.clamp(min=0)  # into the null block: leaving rows out would take a host sync
        index = slots // self.block_size, slots % self.block_size
        self.keys[index] = key
        self.values[index] = value

    def _gather(self, table: Tensor, lengths: Tensor, first_visible: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        positions = torch.arange(table.shape[1] * self.block_size, device=table.device)
        visible = positions < lengths[:, None]  # [num_reqs, positions]
        table = torch.where(visible[:, :: self.block_size], table, 0)  # a stale entry may name unmapped memory
        if first_visible is not None:  # vLLM frees the blocks behind a sliding window, and they may hold NaN too
            visible = visible & (positions >= first_visible[:, :1])
        # Both are [num_reqs, kv_heads, positions, dim]. The mask selects, since an unwritten slot may hold NaN.
        keys, values = (
            torch.where(visible[:, None, :, None], _blocks(cache, table).flatten(1, 2).transpose(1, 2), 0).float()
            for cache in (self.keys, self.values)
        )
        return keys, values, visible


def _blocks(cache: Tensor, table: Tensor) -> Tensor:
    """Returns `cache[table]`. It indexes in the order of memory, since Ascend would copy a transposed cache whole."""
    has_heads_first = cache.stride(2) > cache.stride(1)
    return cache.transpose(1, 2)[table].transpose(2, 3) if has_heads_first else cache[table]


def read_in_pieces(reader: Reader, context: Context, query: Tensor, positions: int) -> Attended:
    """Returns a portable reader's attention, while gathering only about `positions` of each context at a time."""
    blocks = math.ceil(positions / reader.block_size)
    parts = []
    for index, table in enumerate(context.block_table.split(blocks, 1)):
        lengths = context.lengths - index * blocks * reader.block_size
        parts.append(reader.open(context._replace(block_table=table, lengths=lengths))(query))
    outs, lses = torch.stack([part.out for part in parts]), torch.stack([part.lse for part in parts])
    return Attended((outs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0))


def _attend(keys: Tensor, values: Tensor, visible: Tensor, first_visible: Tensor | None, query: Tensor) -> Attended:
    _, query_len, heads, dim = query.shape
    scores = group_heads(query.float(), keys.shape[1]) @ keys.mT * softmax_scale(dim)
    scores = torch.where(visible[:, None, None], scores, HIDDEN)
    if first_visible is not None:
        first = group_heads(first_visible[:, :, None, None].expand(-1, -1, heads, 1), keys.shape[1])
        scores = torch.where(torch.arange(keys.shape[2], device=keys.device) >= first, scores, HIDDEN)
    out, lse = scores.softmax(-1) @ values, scores.logsumexp(-1, keepdim=True)
    return Attended(ungroup_heads(out, query_len), ungroup_heads(lse, query_len)[..., 0])
