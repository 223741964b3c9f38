"""The cache that vLLM's CPU backend keeps for Intel's AMX, in bfloat16.

AMX multiplies tiles whose rows are 16 pairs. For one KV head, a block holds

    keys      [block_size / 16, dim / 2, 16 positions, 2 elements]
    values    [dim / 16, block_size / 2, 16 elements, 2 positions]

No strides turn that into [block_size, dim]. So here the positions and the elements are two dimensions each.
"""

import torch
from torch import Tensor

from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Context, Read, Reader


class TileGatherReader(GatherReader):
    """`keys` and `values` have the usual shape and the right blocks. Within a block they are out of order."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        blocks, block_size, kv_heads, dim = keys.shape
        key_tiles = keys.transpose(1, 2).view(blocks, kv_heads, block_size // 16, dim // 2, 16, 2)
        value_tiles = values.transpose(1, 2).view(blocks, kv_heads, dim // 16, block_size // 2, 16, 2)
        # Both are [blocks, runs of positions, positions in a run, kv_heads, runs of elements, elements in a run].
        self.tiles = key_tiles.permute(0, 2, 4, 1, 3, 5), value_tiles.permute(0, 3, 5, 1, 2, 4)

    def open(self, context: Context) -> Read:
        table = context.block_table
        blocks = table.flatten().clamp(0, len(self.keys) - 1)
        keys, values = (tiles[blocks].reshape(len(blocks), *self.keys.shape[1:]) for tiles in self.tiles)
        in_order = torch.arange(len(blocks), dtype=table.dtype).view_as(table)
        return GatherReader(keys, values).open(context._replace(block_table=in_order))

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        slots = slots.clamp(min=0)
        for tiles, rows in zip(self.tiles, (key, value), strict=True):
            positions, run = slots % self.block_size, tiles.shape[2]
            tiles[slots // self.block_size, positions // run, positions % run] = rows.reshape(-1, *tiles.shape[3:])

    def row(self, block: int, offset: int) -> tuple[Tensor, Tensor]:
        key, value = (tiles[block][divmod(offset, tiles.shape[2])].flatten(1) for tiles in self.tiles)
        return key, value

    def portable(self) -> Reader:
        return self


class TileReader(CpuReader):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self._portable = TileGatherReader(keys, values)
        self._pages = self._portable.tiles

    def row(self, block: int, offset: int) -> tuple[Tensor, Tensor]:
        return self._portable.row(block, offset)

    def portable(self) -> Reader:
        return self._portable
