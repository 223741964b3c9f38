"""How a round reaches the draft's paged KV cache."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The score of a hidden position. It is finite so that a row with nothing to see gives zeros and not NaN.
HIDDEN = -1e30


def softmax_scale(head_dim: int) -> float:
    """Returns the factor of every attention score. A draft with any other factor is left to stock."""
    return float(head_dim**-0.5)


class Context(NamedTuple):
    """The positions that each request committed before this round. All k steps see the same ones."""

    block_table: Tensor  # [num_reqs, max_blocks] int32; entries past a request's last block are stale
    lengths: Tensor  # [num_reqs] int32; 0 in a padded row
    host_lengths: list[int]  # exact only on some platforms, and frozen at capture unless the backend updates them
    num_layers: int = 1  # how many layers have this context open at once
    # [num_reqs, query_len] int32, rising along a row: where each query's sliding window starts. See `masks_windows`.
    first_visible: Tensor | None = None


class Attended(NamedTuple):
    """Attention over the context alone. An empty context may give anything, even NaN."""

    out: Tensor  # [num_reqs, query_len, heads, dim]
    lse: Tensor  # [num_reqs, query_len, heads] float32: the log-sum-exp of the scaled scores


# Takes a query [num_reqs, query_len, heads, dim]. Every query sees the whole context.
Read = Callable[[Tensor], Attended]


class Reader(Protocol):
    """One layer's cache. Block 0 is the null block: it belongs to no request, and may hold anything."""

    keys: Tensor  # [blocks, block_size, kv_heads, dim] with any strides, as is `values`: views of the owner's cache
    values: Tensor
    block_size: int
    # Whether `open` takes `first_visible`. Any other reader is given only the whole blocks of a sliding window.
    masks_windows: bool = False
    # Work that a graph cannot hold, if the reader has any. It is called before each replay, with the real rows' context
    # lengths and the padded number of rows. Layers that share one such function get a single call.
    before_replay: Callable[[Tensor, int], None] | None = None

    def open(self, context: Context) -> Read:
        """Returns a function that attends to the context. What the k reads of a round share is done once, here."""

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Stores [num_tokens, kv_heads, dim] rows at block * block_size + offset. Slot -1 changes no real block."""

    def portable(self) -> "Reader":
        """Returns a reader of the same cache that gathers, in plain torch. That may be this reader itself."""

    @property
    def name(self) -> str:
        """Returns what the log calls it."""
        return "gathering" if self.portable() is self else type(self).__name__

    def row(self, block: int, offset: int) -> tuple[Tensor, Tensor]:
        """Returns one position's key and value [kv_heads, dim], for a check. It may wait for the device."""
        return self.keys[block, offset], self.values[block, offset]

    @contextmanager
    def borrowing(self, num_blocks: int) -> Iterator[None]:
        """Makes the first blocks fit for a check to write and read, and restores them afterwards."""
        with restoring([self.keys[:num_blocks], self.values[:num_blocks]]):
            yield


class QuantizedReader(Reader):
    """A cache in 8 bits. `keys` and `values` have the backend's own layout, with a block in each row.

    No portable reader can read it, so the self-check compares it with a plain cache of the same rows.
    """

    dtype: torch.dtype  # of the cache's elements

    @property
    def name(self) -> str:
        return type(self).__name__

    def portable(self) -> Reader:
        raise ValueError("A quantized KV cache cannot be gathered.")

    @abstractmethod
    def largest_values(self) -> Tensor:
        """Returns [kv_heads, dim]: the magnitude up to which the cache can hold each channel of a value."""


@contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, original in zip(tensors, saved, strict=True):
            tensor.copy_(original)
