"""How a round reaches the draft's paged KV cache."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

# The score of a hidden position. It is finite so that a row with nothing to see gives zeros and not NaN.
HIDDEN = -1e30


class Context(NamedTuple):
    """The positions that each request committed before this round. All k steps see the same ones."""

    block_table: Tensor  # [num_reqs, max_blocks] int32; entries past a request's last block are stale
    lengths: Tensor  # [num_reqs] int32; 0 in a padded row
    host_lengths: list[int]  # exact only on some platforms, and frozen at capture unless the backend updates them
    num_layers: int = 1  # that have this context open at once
    first_visible: Tensor | None = None  # [num_reqs, query_len]; only a portable reader takes it


class Attended(NamedTuple):
    """Attention over the context alone. An empty context may give anything, even NaN."""

    out: Tensor  # [num_reqs, query_len, heads, dim]
    lse: Tensor  # [num_reqs, query_len, heads] float32: the log-sum-exp of the scaled scores


# Takes a query [num_reqs, query_len, heads, dim]. Every query sees the whole context, scaled by dim ** -0.5.
Read = Callable[[Tensor], Attended]


class Reader(Protocol):
    """One layer's cache. Block 0 is the null block: it belongs to no request, and may hold anything."""

    keys: Tensor  # [blocks, block_size, kv_heads, dim] with any strides, as is `values`: views of the owner's cache
    values: Tensor
    block_size: int
    # If set, it does what a graph cannot hold. Call it before each replay, with the real rows' context lengths and the
    # padded number of rows. Several layers may have the same one.
    before_replay: Callable[[Tensor, int], None] | None = None

    def open(self, context: Context) -> Read:
        """Do once what the k reads of a round have in common."""

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Store [num_tokens, kv_heads, dim] rows at block * block_size + offset. Slot -1 changes no real block."""

    def portable(self) -> "Reader":
        """A reader of the same cache that gathers, in plain torch. It may be this one."""
