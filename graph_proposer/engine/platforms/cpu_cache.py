"""The layouts of the KV cache on vLLM's CPU backend. Its shape is the usual one, and its order of elements is not."""

from typing import Any

import torch
from torch import Tensor

from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.attention.cpu_tiles import TileReader


def reader_of(attention: Any) -> CpuReader | None:
    """Returns None for a layout that we do not read, such as Arm's, or if vLLM does not write it as we expect."""
    isa, cache = getattr(attention, "isa", ""), attention.kv_cache
    if not isinstance(cache, Tensor) or cache.shape[1::2] != (attention.num_kv_heads, 2 * attention.head_size):
        return None
    trial = cache.new_zeros(2, *cache.shape[1:])
    reader = reader_for_isa(isa, trial)
    if reader is None or not _writes_as_vllm_does(reader, trial, attention):
        return None
    return reader_for_isa(isa, cache)


def reader_for_isa(isa: str, cache: Tensor) -> CpuReader | None:
    """`isa` is vLLM's name for an attention kernel. `cache` is [blocks, kv_heads, block_size, 2 * dim]."""
    blocks, kv_heads, block_size, _ = cache.shape
    # A head's part of a block is all its keys, and then all its values.
    keys, values = cache.view(blocks, kv_heads, 2, block_size, -1).unbind(2)
    if isa == "amx":
        return TileReader(keys.transpose(1, 2), values.transpose(1, 2))
    if isa in ("vec", "vec16"):  # for AVX2 and AVX-512 alike
        by_element = keys.view(blocks, kv_heads, -1, block_size)
        return CpuReader(by_element.permute(0, 3, 1, 2), values.transpose(1, 2))
    return None


def _writes_as_vllm_does(reader: CpuReader, trial: Tensor, attention: Any) -> bool:
    """Has both write a whole block of `trial`. The rest of the self-check uses only our own writes."""
    slots = reader.block_size + torch.arange(reader.block_size)
    generator = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, *reader.keys.shape[1:], generator=generator).to(trial)
    reader.portable().write(key, value, slots)
    vllms = torch.zeros_like(trial)
    attention.impl.do_kv_cache_update(attention, key, value, vllms, slots)
    return vllms.equal(trial)
