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

MAX_CONTEXT = 262_144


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
        f"{num_heads} heads over {kv_heads} KV heads": num_heads > min(256, 64 * kv_heads),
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

    def portable(self) -> Reader:
        return self if isinstance(self, AscendGatherReader) else AscendGatherReader(self.keys, self.values)


class AscendReader(_PagedReader):
    """Fused paged attention. It masks by the host's lengths, so they must be exact."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        # The operator's BSND layout takes [pages, block_size, kv_heads * dim].
        self._key_pages, self._value_pages = self._pages.keys.flatten(2), self._pages.values.flatten(2)

    def open(self, context: Context) -> Read:
        table = context.block_table * self._pages.step
        # The result for an empty context is undefined: read one position, and select it away, since it may be NaN.
        lengths = [length or 1 for length in context.host_lengths]
        has_context = (context.lengths > 0)[:, None, None, None]

        def read(query: Tensor) -> Attended:
            _, query_len, heads, dim = query.shape
            if query_len != 1:
                raise ValueError(f"The Ascend reader takes one query a request, not {query_len}.")
            out, lse = torch.ops.npu.npu_fused_infer_attention_score(
                query.contiguous(),
                self._key_pages,
                self._value_pages,
                input_layout="BSND",  # TND is documented for heads of size 128 and 192 only
                block_table=table,
                block_size=self.block_size,
                actual_seq_lengths_kv=lengths,
                num_heads=heads,
                num_key_value_heads=self.keys.shape[2],
                scale=dim**-0.5,
                softmax_lse_flag=True,
            )
            lse = torch.where(has_context, lse, HIDDEN)  # [num_reqs, heads, 1, 1]
            return Attended(torch.where(has_context, out, 0), lse.view(-1, 1, heads))

        return read


class AscendGatherReader(_PagedReader):
    """The portable read, which masks by the device's lengths, without a copy of the whole cache."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self._gather = GatherReader(self._pages.keys, self._pages.values)

    def open(self, context: Context) -> Read:
        return self._gather.open(context._replace(block_table=context.block_table * self._pages.step))
