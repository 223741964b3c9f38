"""Limits the context to about its last positions, by dropping whole leading blocks. No kernel has to know."""

import math
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Lengths = TypeVar("Lengths", Tensor, NDArray[np.int32])


class Window:
    def __init__(self, size: int, block_size: int) -> None:
        self._size = size
        self._block_size = block_size
        self.max_blocks = math.ceil((size + block_size - 1) / block_size)  # the most that can remain

    def dropped(self, context_lens: Lengths) -> Lengths:
        """Returns the most positions that can be dropped, in whole blocks, while `size` positions remain."""
        blocks: Lengths = (context_lens - self._size).clip(min=0) // self._block_size
        return blocks * self._block_size

    def table(self, block_table: Tensor, dropped: Tensor) -> Tensor:
        """Returns the entries of the block table that remain, [num_reqs, at most `max_blocks`]."""
        width = block_table.shape[1]
        columns = torch.arange(min(width, self.max_blocks), device=block_table.device)
        return block_table.gather(1, (dropped[:, None] // self._block_size + columns).clamp(max=width - 1))
