"""Stands in for flash_attn_npu_3 (FA3), which is compiled with CANN. Signatures and limits are from its source."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from zlib import crc32

import torch

from tests.ascend.support import kernels, stand_in
from tests.ascend.support.kernels import HALF, require


def _tiling(cache_seqlens, cu_seqlens_q, *sizes):
    """A plan suits the call that it was made for and no other, so here it is that call's checksum."""
    batch_size = sizes[0]
    call = cache_seqlens[:batch_size].tolist(), cu_seqlens_q[: batch_size + 1].tolist(), sizes[1:]
    return torch.tensor([batch_size, crc32(repr(call).encode())]).view(torch.uint8)


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, qkv_dtype=torch.bfloat16,
    *, cu_seqlens_q, page_size, causal=False, window_size=(-1, -1), has_softcap=False, num_splits=0,
):  # fmt: skip
    require(not stand_in.is_current_stream_capturing(), "no planning in a capture: it runs on a stream of its own")
    require(cache_seqlens.dtype == cu_seqlens_q.dtype == torch.int32, "int32 lengths")
    sizes = batch_size, max_seqlen_k // page_size, num_heads_q, num_heads_kv, headdim, page_size, causal, window_size
    plan = torch.empty(16, dtype=torch.uint8)
    stand_in.launch_unseen("FA3's plan", lambda: plan.copy_(_tiling(cache_seqlens, cu_seqlens_q, *sizes)))
    return plan


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, softmax_scale, scheduler_metadata,
    causal=False, window_size=(-1, -1), softcap=0.0, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    (tokens, heads, dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    require(q.dtype in HALF and q.dtype == k_cache.dtype == v_cache.dtype, "one dtype, float16 or bfloat16")
    require(dim <= 256 and page_table.is_contiguous(), "a head size of at most 256, and a contiguous table")
    require(not softcap, "no cap")
    mask = {"sparse_mode": 3 * causal}
    if window_size != (-1, -1):  # its kernel is fused attention's
        mask = {"sparse_mode": 4, "pre_tokens": window_size[0], "next_tokens": 0 if causal else window_size[1]}
    # The published source ignores strides. vllm-ascend's own call, which asks for no `lse`, counts on a later one.
    require(not return_softmax_lse or (q.is_contiguous() and k_cache.is_contiguous()), "contiguous inputs")
    out, lse = torch.empty(q.shape, dtype=q.dtype), torch.empty(heads, tokens, dtype=torch.float32)

    def run():
        rows = int(scheduler_metadata.view(torch.int64)[0])
        # As wide as the table was at the launch, but as long as the plan says.
        table = page_table.as_strided((rows, page_table.shape[1]), page_table.stride())
        lengths, starts = cache_seqlens.as_strided([rows], [1]), cu_seqlens_q.as_strided([rows + 1], [1])
        expected = _tiling(lengths, starts, rows, table.shape[1], heads, kv_heads, dim, page_size, causal, window_size)
        require(torch.equal(scheduler_metadata, expected), "a plan that was made for these lengths and shapes")
        require(starts.diff().max() <= max_seqlen_q, "no row of more than max_seqlen_q queries")
        end = int(starts[-1])
        found = kernels.attention(
            q[:end], k_cache.flatten(2), v_cache.flatten(2), input_layout="TND", num_heads=heads, scale=softmax_scale,
            num_key_value_heads=kv_heads, block_size=page_size, block_table=table, softmax_lse_flag=True,
            actual_seq_lengths=starts[1:].tolist(), actual_seq_lengths_kv=lengths.tolist(), **mask,
            atten_mask=torch.empty(2048, 2048, device="meta") if mask["sparse_mode"] else None,
        )  # fmt: skip
        out[:end], lse[:, :end] = found[0], found[1][..., 0].T

    stand_in.launch_unseen("FA3", run, count=2)  # it fills `lse` first
    return (out, lse, None, None) if return_softmax_lse else out


def install():
    module = sys.modules["flash_attn_npu_3"] = module_from_spec(ModuleSpec("flash_attn_npu_3", None))
    module.get_scheduler_metadata, module.flash_attn_with_kvcache = get_scheduler_metadata, flash_attn_with_kvcache
