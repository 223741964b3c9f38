"""The reader of the 950's MXFP8 cache, through the operator that vllm-ascend reads it with.

Keys and values are 8-bit floats, each times a power of two. A key has such a scale for every 32 elements. A value's
scales are those of its channels, from the checkpoint, and every block holds a copy of them.

The round's tail is not quantized, so its drafts are a little closer to an unquantized draft's than stock's are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch_npu
from cann_ops_transformer.ops import quant_flash_attn, quant_flash_attn_metadata  # type: ignore[import-not-found]
from torch import Tensor

from graph_proposer.round.attention.ascend import Write
from graph_proposer.round.attention.flash_attn import Call, Planner, by_request
from graph_proposer.round.attention.reader import Attended, Context, QuantizedReader, Read, restoring, softmax_scale

QUANT_MODE = 1  # the operator's number for MXFP8
MAX_DECODE_ROWS = 80  # up to this many queries for a KV head, the operator's kernel for decodes is the faster


class Mxfp8Cache(NamedTuple):
    """vllm-ascend's views of a layer's cache, each strided in its blocks. A scale is the uint8 of its exponent."""

    keys: Tensor  # [blocks, kv_heads, dim / 32, block_size, 32], as is `values`
    values: Tensor
    key_scales: Tensor  # [blocks, kv_heads, block_size / 16, dim / 64, 16, 2]
    value_scales: Tensor  # [blocks, kv_heads, dim / 16, block_size / 64, 16, 2]


class Mxfp8Reader(QuantizedReader):
    dtype = torch.float8_e4m3fn

    def __init__(self, cache: Mxfp8Cache, channel_scales: Tensor, write: Write, planner: Planner) -> None:
        """`channel_scales` [kv_heads * dim] are the checkpoint's scales of the values."""
        self.keys, self.values = cache.keys, cache.values
        _, self._kv_heads, _, self.block_size, _ = cache.keys.shape
        self._cache = cache
        self._channel_scales = channel_scales.view(self._kv_heads, -1)
        self._write = write
        self._planner = planner

    def open(self, context: Context) -> Read:
        table = context.block_table.contiguous()

        def read(query: Tensor) -> Attended:
            _, query_len, heads, dim = query.shape
            quantized, scales = torch_npu.npu_dynamic_mx_quant(query.flatten(0, 1), dst_type=self.dtype)
            # The layout of the queries' scales picks the kernel.
            is_decode = heads // self._kv_heads * query_len <= MAX_DECODE_ROWS
            if is_decode:
                scales = torch.unflatten(scales.view(torch.uint8), 1, (self._kv_heads, -1)).transpose(0, 1).contiguous()
            layouts = ("layout_kv", "PA_NZ"), ("layout_q_descale", "N2TGD" if is_decode else "TND")
            call = Call(quant_flash_attn_metadata, (heads, self._kv_heads, dim, QUANT_MODE), query_len, layouts)
            out, lse = quant_flash_attn(
                quantized,
                self.keys,
                self.values,
                scales.view(torch.float8_e8m0fnu),
                self._cache.key_scales.view(torch.float8_e8m0fnu),
                self._cache.value_scales.view(torch.float8_e8m0fnu),
                QUANT_MODE,
                block_table=table,
                softmax_scale=softmax_scale(dim),
                return_softmax_lse=True,
                **self._planner.keywords(call, context),
            )
            return by_request(out, lse, query)

        return read

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        self._write(key.contiguous(), value.contiguous(), slots.int().contiguous())

    def row(self, block: int, offset: int) -> tuple[Tensor, Tensor]:
        # They travel as bytes, since a strided copy of 8-bit floats runs on the slow AI CPU.
        key, value = (
            cache.view(torch.uint8)[block, :, :, offset].cpu().view(self.dtype).float()  # [kv_heads, dim / 32, 32]
            for cache in (self.keys, self.values)
        )
        key_scales = self._cache.key_scales[block, :, offset // 16, :, offset % 16].cpu().flatten(1)
        key = key * _powers(key_scales)[..., None]
        return key.flatten(1), value.flatten(1) * _powers(self._channel_scales.cpu())

    def largest_values(self) -> Tensor:
        return _powers(self._channel_scales.cpu()) * torch.finfo(self.dtype).max

    @contextmanager
    def borrowing(self, num_blocks: int) -> Iterator[None]:
        """Beside a hybrid target, a free block may hold a linear layer's state where the values' scales belong."""
        with restoring([part.view(torch.uint8)[:num_blocks] for part in self._cache]):
            self._cache.value_scales[:num_blocks] = self._channel_scales.view(self._kv_heads, -1, 1, 16, 1)
            yield


def _powers(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - 127)
