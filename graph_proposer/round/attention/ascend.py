"""Readers of vllm-ascend's cache, in which blocks of keys and blocks of values alternate in one allocation.

Neither half is contiguous, and most Ascend operators copy a strided input whole. So those operators get contiguous
views that span the other half's blocks too, and a block table that is scaled to skip those blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Attended, Context, Read, Reader, softmax_scale
from graph_proposer.round.attention.sliding import CutLengths
from graph_proposer.round.attention.tail import group_heads, ungroup_heads

# The limits of one call to fused attention.
MAX_CONTEXT = 262_144
MAX_HEADS = 256
MAX_GROUP = 64  # query heads for each KV head


# Stores rows of keys and of values, [num_tokens, kv_heads, dim], at int32 slots. All three are contiguous.
Write = Callable[[Tensor, Tensor, Tensor], None]


class Pages(NamedTuple):
    keys: Tensor  # [pages, block_size, kv_heads, dim] with no gaps, as is `values`. Heads may lie before positions
    values: Tensor
    per_block: int  # block b is page b * per_block


def as_pages(keys: Tensor, values: Tensor) -> Pages | None:
    """Returns views of caches [blocks, block_size, kv_heads, dim], or None unless blocks are whole pages apart."""
    block = keys[0]
    per_block, rest = divmod(keys.stride(0), block.numel())
    are_alike = keys.shape == values.shape and keys.stride() == values.stride()
    has_no_gaps = block.is_contiguous() or block.transpose(0, 1).is_contiguous()
    if rest or not per_block or not has_no_gaps or not are_alike:
        return None
    shape = ((len(keys) - 1) * per_block + 1, *block.shape)
    strides = (block.numel(), *block.stride())
    return Pages(keys.as_strided(shape, strides), values.as_strided(shape, strides), per_block)


def why_not_tnd(pages: Pages, num_heads: int) -> str | None:
    """Returns the limit of fused attention's TND layout that this cache breaks, if any. FA3 has the same limits."""
    # The kernel's offsets have 32 bits.
    return _why_not(pages, num_heads, max_dim=256, element_bits=32)


def why_not_bsnd(pages: Pages, num_heads: int, max_context: int) -> str | None:
    if max_context > MAX_CONTEXT:
        return f"contexts of {max_context} positions"
    return _why_not(pages, num_heads, max_dim=512, element_bits=31)


def _why_not(pages: Pages, num_heads: int, max_dim: int, element_bits: int) -> str | None:
    _, block_size, kv_heads, dim = pages.keys.shape
    reasons = {
        f"a cache of {pages.keys.dtype}": pages.keys.dtype not in (torch.float16, torch.bfloat16),
        f"blocks of {block_size} positions": block_size % 16 or block_size > 512,
        f"heads of size {dim}": dim > max_dim or kv_heads * dim > 65_535,
        f"{num_heads} heads over {kv_heads} KV heads": num_heads > min(MAX_HEADS, MAX_GROUP * kv_heads),
        f"a cache of 2 ** {element_bits} elements or more": pages.keys.numel() >= 2**element_bits,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _scatter(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """The call that vllm-ascend makes, on the same strided pair. The default mode is another layout."""
    torch_npu.npu_scatter_pa_kv_cache(key, value, keys, values, slots, cache_mode="Norm")


class _PagedReader(Reader):
    """A cache with heads before positions is given as a transposed view, and needs a `write` of its own."""

    def __init__(self, keys: Tensor, values: Tensor, write: Write | None = None) -> None:
        pages = as_pages(keys, values)
        if pages is None:
            raise ValueError(f"Caches with strides {keys.stride()} and {values.stride()} are not made of whole pages.")
        self.keys, self.values = keys, values
        self.block_size = keys.shape[1]
        self._pages = pages
        self._write = write or partial(_scatter, keys, values)

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        self._write(key.contiguous(), value.contiguous(), slots.int().contiguous())


class AscendGatherReader(_PagedReader):
    """The portable read, which masks by the device's lengths, without a copy of the whole cache."""

    masks_windows = True

    def __init__(self, keys: Tensor, values: Tensor, write: Write | None = None) -> None:
        super().__init__(keys, values, write)
        self._gather = GatherReader(self._pages.keys, self._pages.values)

    def open(self, context: Context) -> Read:
        return self._gather.open(context._replace(block_table=context.block_table * self._pages.per_block))

    def portable(self) -> Reader:
        return self


class InPlaceReader(_PagedReader):
    def __init__(self, keys: Tensor, values: Tensor, write: Write | None = None) -> None:
        super().__init__(keys, values, write)
        # It is made now, because a compiler copies a cache whose views are made inside its graph.
        self._portable = AscendGatherReader(keys, values, write)

    def portable(self) -> Reader:
        return self._portable


class TndReader(InPlaceReader):
    """The call of vllm-ascend's own attention, on the same strided pair. The host's lengths must be exact."""

    def open(self, context: Context) -> Read:
        table = context.block_table.contiguous()
        lengths = _at_least_one(context.host_lengths)

        def read(query: Tensor) -> Attended:
            num_reqs, query_len, heads, dim = query.shape
            out, lse = torch.ops.npu.npu_fused_infer_attention_score(
                query.flatten(0, 1).contiguous(),
                self._as_given(self.keys),
                self._as_given(self.values),
                input_layout="TND",
                block_table=table,
                block_size=self.block_size,
                actual_seq_lengths=[query_len * (row + 1) for row in range(num_reqs)],
                actual_seq_lengths_kv=lengths,
                num_heads=heads,
                num_key_value_heads=self.keys.shape[2],
                scale=softmax_scale(dim),
                softmax_lse_flag=True,
            )
            return Attended(out.view(query.shape), lse.view(query.shape[:3]))

        return read

    @staticmethod
    def _as_given(cache: Tensor) -> Tensor:
        """Returns the view by whose shape the operator knows the cache's layout."""
        return cache.flatten(2)


class HeadsFirstReader(TndReader):
    """The same call on a cache that lies as [blocks, kv_heads, block_size, dim]."""

    @staticmethod
    def _as_given(cache: Tensor) -> Tensor:
        return cache.transpose(1, 2)


class BsndReader(InPlaceReader):
    """The same operator's other kernel, on contiguous views. It is slower to share a context among the cores."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self._key_pages, self._value_pages = self._pages.keys.flatten(2), self._pages.values.flatten(2)

    def open(self, context: Context) -> Read:
        table = context.block_table * self._pages.per_block
        kv_heads = self.keys.shape[2]
        lengths = _at_least_one(context.host_lengths)

        def read_at_once(query: Tensor) -> Attended:
            # Every query sees the whole context, so a request's queries can pass for more heads of one query.
            num_reqs, query_len, heads, dim = query.shape
            out, lse = torch.ops.npu.npu_fused_infer_attention_score(
                _fold(query, kv_heads).contiguous(),
                self._key_pages,
                self._value_pages,
                input_layout="BSND",
                block_table=table,
                block_size=self.block_size,
                actual_seq_lengths_kv=lengths,
                num_heads=query_len * heads,
                num_key_value_heads=kv_heads,
                scale=softmax_scale(dim),
                softmax_lse_flag=True,
            )
            out, lse = (_unfold(x, kv_heads, query_len) for x in (out, lse.view(num_reqs, 1, -1, 1)))
            return Attended(out, lse.view(num_reqs, query_len, heads))

        def read(query: Tensor) -> Attended:
            most = min(MAX_HEADS, MAX_GROUP * kv_heads) // query.shape[2]  # queries in one call
            if query.shape[1] <= most:
                return read_at_once(query)
            parts = [read_at_once(part) for part in query.split(most, 1)]
            return Attended(torch.cat([part.out for part in parts], 1), torch.cat([part.lse for part in parts], 1))

        return read


def _at_least_one(lengths: list[int]) -> list[int]:
    """The operator is undefined for an empty context, so such a row reads one position."""
    positive = [length or 1 for length in lengths]
    return CutLengths(positive, lengths.cut) if isinstance(lengths, CutLengths) else positive


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """Returns [num_reqs, query_len, heads, dim] as [num_reqs, 1, query_len * heads, dim], ordered by KV head."""
    return x if x.shape[1] == 1 else group_heads(x, kv_heads).flatten(1, 2)[:, None]


def _unfold(x: Tensor, kv_heads: int, query_len: int) -> Tensor:
    return x if query_len == 1 else ungroup_heads(torch.unflatten(x[:, 0], 1, (kv_heads, -1)), query_len)
