"""Which of vLLM's attention backends keep a plain KV cache.

The shape cannot tell. ROCm's shuffled cache at two KV heads, and the cache of vLLM's CPU backend, have the plain shape
and another order of elements.
"""

from typing import Any

# Each of these reads its cache as [blocks, kv_heads, block_size, key | value]. A subclass may not, so it needs a row.
_PLAIN = {
    "FlashAttentionBackend",
    "FlashInferBackend",
    "FlashInferTSBackend",
    "FlexAttentionBackend",
    "HpcAttentionBackend",
    "RocmRdnaAttentionBackend",
    "TritonAttentionBackend",
    "XpuAttentionBackend",
    "SdpaBackend",  # the host platform's
}
_PLAIN_UNLESS_SHUFFLED = {"AiterFlashAttentionBackend", "RocmAiterUnifiedAttentionBackend"}


def keeps_a_plain_cache(attention: Any) -> bool:
    name = attention.attn_backend.__name__
    if name in _PLAIN_UNLESS_SHUFFLED:
        from vllm._aiter_ops import rocm_aiter_ops

        return not rocm_aiter_ops.is_shuffle_kv_cache_enabled()
    return name in _PLAIN
