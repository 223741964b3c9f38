"""Readers of vllm-ascend's cache, in which blocks of keys and blocks of values alternate in one allocation.

Neither half is contiguous, and an Ascend operator copies a strided input whole. So reads go through contiguous views
that span the other half's blocks too, with the block table scaled to skip those.
"""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from graph_proposer.attention.gather import GatherReader
from graph_proposer.attention.reader import HIDDEN, Attended, Context, Read, Reader
from graph_proposer.attention.tail import group_heads, ungroup_heads

# Of one call to fused attention.
MAX_CONTEXT, MAX_HEADS, MAX_GROUP = 262_144, 256, 64


class Pages(NamedTuple):
    keys: Tensor  # [pages, block_size, kv_heads, dim], contiguous, as is `values`
    values: Tensor
    step: int  # block b is page b * step


def as_pages(keys: Tensor, values: Tensor) -> Pages | None:
    """Views of caches [blocks, block_size, kv_heads, dim], or None if their blocks are not whole pages apart."""
    block = keys[0]
    step, rest = divmod(keys.stride(0), block.numel())
    if rest or not step or not block.is_contiguous() or (keys.shape, keys.stride()) != (values.shape, values.stride()):
        return None
    _, kv_heads, dim = block.shape
    shape, strides = ((len(keys) - 1) * step + 1, *block.shape), (block.numel(), kv_heads * dim, dim, 1)
    return Pages(keys.as_strided(shape, strides), values.as_strided(shape, strides), step)


def fused_attention_obstacle(pages: Pages, num_heads: int, max_context: int) -> str | None:
    """The documented limit of npu_fused_infer_attention_score that this cache breaks, if any."""
    _, block_size, kv_heads, dim = pages.keys.shape
    obstacles = {
        f"a cache of {pages.keys.dtype}": pages.keys.dtype not in (torch.float16, torch.bfloat16),
        f"blocks of {block_size} positions": block_size % 16 or block_size > 512,
        f"heads of size {dim}": dim > 512 or kv_heads * dim > 65_535,
        f"{num_heads} heads over {kv_heads} KV heads": num_heads > min(MAX_HEADS, MAX_GROUP * kv_heads),
        f"contexts of {max_context} positions": max_context > MAX_CONTEXT,
        "a cache of 2 ** 31 elements or more": pages.keys.numel() >= 2**31,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


class _PagedReader(Reader):
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        pages = as_pages(keys, values)
        if pages is None:
            raise ValueError(f"Caches with strides {keys.stride()} and {values.stride()} are not made of whole pages.")
        self.keys, self.values, self.block_size = keys, values, keys.shape[1]
        self._pages = pages

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        # The call that vllm-ascend makes, on the same strided pair. The default mode is another layout.
        torch_npu.npu_scatter_pa_kv_cache(
            key.contiguous(), value.contiguous(), self.keys, self.values, slots.int().contiguous(), cache_mode="Norm"
        )


class AscendReader(_PagedReader):
    """Fused paged attention. It masks by the host's lengths, so they must be exact."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        # The operator's BSND layout takes [pages, block_size, kv_heads * dim].
        self._key_pages, self._value_pages = self._pages.keys.flatten(2), self._pages.values.flatten(2)
        # Now, because a compiler copies a cache whose views are made inside its graph.
        self._portable = AscendGatherReader(keys, values)

    def open(self, context: Context) -> Read:
        table, kv_heads = context.block_table * self._pages.step, self.keys.shape[2]
        # The result for an empty context is undefined: read one position, and select it away, since it may be NaN.
        lengths = [length or 1 for length in context.host_lengths]
        has_context = (context.lengths > 0)[:, None, None, None]

        def read_at_once(query: Tensor) -> Attended:
            # Every query sees the whole context, so a request's queries can pass for more heads of a single one.
            num_reqs, query_len, heads, dim = query.shape
            out, lse = torch.ops.npu.npu_fused_infer_attention_score(
                _fold(query, kv_heads).contiguous(),
                self._key_pages,
                self._value_pages,
                input_layout="BSND",  # TND is documented for heads of size 128 and 192 only
                block_table=table,
                block_size=self.block_size,
                actual_seq_lengths_kv=lengths,
                num_heads=query_len * heads,
                num_key_value_heads=kv_heads,
                scale=dim**-0.5,
                softmax_lse_flag=True,
            )
            lse = torch.where(has_context, lse, HIDDEN).view(num_reqs, 1, -1, 1)
            out, lse = (_unfold(x, kv_heads, query_len) for x in (torch.where(has_context, out, 0), lse))
            return Attended(out, lse.view(num_reqs, query_len, heads))

        def read(query: Tensor) -> Attended:
            most = min(MAX_HEADS, MAX_GROUP * kv_heads) // query.shape[2]
            if query.shape[1] <= most:
                return read_at_once(query)
            parts = [read_at_once(part) for part in query.split(most, 1)]
            return Attended(torch.cat([part.out for part in parts], 1), torch.cat([part.lse for part in parts], 1))

        return read

    def portable(self) -> Reader:
        return self._portable


class AscendGatherReader(_PagedReader):
    """The portable read, which masks by the device's lengths, without a copy of the whole cache."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self._gather = GatherReader(self._pages.keys, self._pages.values)

    def open(self, context: Context) -> Read:
        return self._gather.open(context._replace(block_table=context.block_table * self._pages.step))

    def portable(self) -> Reader:
        return self


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """[num_reqs, query_len, heads, dim] -> [num_reqs, 1, query_len * heads, dim], each KV head's queries together."""
    return x if x.shape[1] == 1 else group_heads(x, kv_heads).flatten(1, 2)[:, None]


def _unfold(x: Tensor, kv_heads: int, query_len: int) -> Tensor:
    return x if query_len == 1 else ungroup_heads(torch.unflatten(x[:, 0], 1, (kv_heads, -1)), query_len)
