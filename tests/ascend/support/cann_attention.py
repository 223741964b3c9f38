"""Stands in for cann_ops_transformer, which has the 950's FlashAttn and its quantized form.

Signatures and limits are from the operators' documentation in CANN's ops-transformer.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from zlib import crc32

import torch

from tests.ascend.support import stand_in
from tests.ascend.support.kernels import HALF, require
from tests.ascend.support.quantized_kernels import FP8, powers

# How a layout's axes become [blocks, block_size, kv_heads, ...], and how many leading axes may be strided.
_LAYOUTS = {"PA_BBND": ((0, 1, 2, 3), 1), "PA_BNBD": ((0, 2, 1, 3), 2), "PA_NZ": ((0, 3, 1, 2, 4), 2)}


def _settings(
    *, cu_seqlens_q, seqused_kv, layout_q, layout_kv, layout_out, max_seqlen_q=-1, max_seqlen_kv=-1, mask_mode=0,
    win_left=-1, win_right=-1, cu_seqlens_kv=None, seqused_q=None, layout_q_descale=None,
):  # fmt: skip
    """Checks the arguments that a call shares with its plan. Returns a function for their checksum."""
    require((layout_q, layout_out) == ("TND", "TND") and layout_kv in _LAYOUTS, "packed queries and a paged cache")
    require(cu_seqlens_kv is None and seqused_q is None and max_seqlen_kv == -1, "lengths as vllm-ascend gives them")
    require(cu_seqlens_q.dtype == seqused_kv.dtype == torch.int32, "int32 lengths")
    require(cu_seqlens_q.shape == (len(seqused_kv) + 1,), "one length a row, and one more start")
    require(mask_mode == 4 or (mask_mode in (0, 3) and win_left == win_right == -1), "a window with mask_mode 4 only")

    def checksum(*sizes):
        call = cu_seqlens_q.tolist(), seqused_kv.tolist(), mask_mode, win_left, win_right, layout_kv, layout_q_descale
        return crc32(repr((call, sizes)).encode()) >> 1

    return checksum


def _plan(sizes, settings):
    """A plan suits the call that it was made for and no other, so here it is that call's checksum."""
    checksum, starts = _settings(**settings), settings["cu_seqlens_q"]
    plan = torch.empty(1, dtype=torch.int32, device=starts.device)
    if not plan.is_meta:
        # vllm-ascend has found that the operator reads past the end of a slice.
        require(starts.untyped_storage().nbytes() == starts.nbytes, "query starts that fill their storage")
        stand_in.launch_unseen("FlashAttn's plan", lambda: plan.fill_(checksum(*sizes)))
    return plan


def flash_attn_metadata(num_heads_q, num_heads_kv, head_dim, **settings):
    return _plan((num_heads_q, num_heads_kv, head_dim), settings)


def quant_flash_attn_metadata(num_heads_q, num_heads_kv, head_dim, quant_mode, **settings):
    require(quant_mode == 1 and settings.get("mask_mode") != 4, "MXFP8, with no window")
    return _plan((num_heads_q, num_heads_kv, head_dim), settings)


def _by_position(cache, layout):
    order, strided = _LAYOUTS[layout]
    require(cache.dim() == len(order) and cache[(0,) * strided].is_contiguous(), f"a cache in the layout {layout}")
    return cache.permute(order)


def _visible(num_queries, length, mask_mode=0, win_left=-1, win_right=-1, **_):
    """The queries are the last positions."""
    distance = torch.arange(length - num_queries, length)[:, None] - torch.arange(length)
    left, right = (length if side < 0 else side for side in (win_left, 0 if mask_mode == 3 else win_right))
    return (distance <= left) & (-distance <= right) | (mask_mode == 0)


def _launch(name, q, shape, dtype, inputs, round_weights, *, block_table, metadata, softmax_scale, attn_mask=None,
            sinks=None, return_softmax_lse=False, **settings):  # fmt: skip
    """`inputs(blocks)` gives the queries and those blocks' keys and values in float32. `shape` is the cache's."""
    checksum, (num_blocks, block_size, kv_heads), (tokens, heads, dim) = _settings(**settings), shape[:3], q.shape
    starts, lengths = settings["cu_seqlens_q"], settings["seqused_kv"]
    require(q.is_contiguous() and tokens and dim in (64, 72, 128, 256), "contiguous heads of size 64, 72, 128 or 256")
    require(heads % kv_heads == 0 and sinks is None, "whole groups of heads, and no sinks")
    require(block_size % 16 == 0 and block_size <= 1024, "a block size that is a multiple of 16, up to 1,024")
    require(block_table.dtype == torch.int32 and block_table.is_contiguous(), "a contiguous int32 block table")
    require(len(block_table) == len(lengths), "one row of the block table a row")
    require((attn_mask is None) == (settings["mask_mode"] == 0), "a mask unless mask_mode is 0")
    require(attn_mask is None or (attn_mask.shape, attn_mask.dtype) == ((2048, 2048), torch.int8), "the usual mask")
    out = torch.empty(q.shape, dtype=dtype, device=q.device)
    lse = torch.empty(heads, tokens, dtype=torch.float32, device=q.device)

    def run():
        require(int(metadata[0]) == checksum(heads, kv_heads, dim), "a plan that was made for these arguments")
        require(starts[0] == 0 and starts[-1] <= tokens and starts.diff().min() >= 0, "rising query starts")
        require(starts.diff().max() <= settings["max_seqlen_q"], "no row of more than max_seqlen_q queries")
        require(lengths.min() > 0 and lengths.max() <= block_table.shape[1] * block_size, "lengths inside the table")
        out.zero_()
        for row, (start, end, length) in enumerate(zip(starts[:-1], starts[1:], lengths.tolist(), strict=True)):
            blocks = block_table[row, : -(-length // block_size)]
            require(((blocks >= 0) & (blocks < num_blocks)).all(), "block ids inside the cache")
            queries, *cached = inputs(blocks)
            visible = _visible(int(end - start), length, **settings)
            seen = visible.any(0)
            keys, values = (each.reshape(-1, kv_heads, dim)[:length][seen] for each in cached)
            scores = torch.einsum("qhgd,shd->hgqs", queries[start:end].unflatten(1, (kv_heads, -1)), keys)
            scores = (scores * softmax_scale).masked_fill(~visible[:, seen], -torch.inf)
            out[start:end] = torch.einsum("hgqs,shd->qhgd", round_weights(scores), values).flatten(1, 2)
            lse[:, start:end] = scores.logsumexp(-1).flatten(0, 1)

    stand_in.launch_unseen(name, run)
    return out, lse if return_softmax_lse else torch.empty(0)


def flash_attn(q, k, v, **options):
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype and k.shape == v.shape, "float16 or bfloat16 throughout")
    keys, values = (_by_position(cache, options["layout_kv"]) for cache in (k, v))
    require(keys.shape[3:] == q.shape[2:], "keys of the queries' size")

    def inputs(blocks):
        return q.float(), keys[blocks].float(), values[blocks].float()

    return _launch("FlashAttn", q, keys.shape, q.dtype, inputs, lambda scores: scores.softmax(-1), **options)


def _softmax_in_fp8(scores):
    """The operator rounds the weights too."""
    if not scores.numel():
        return scores
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights.to(FP8).float() / weights.sum(-1, keepdim=True)


def quant_flash_attn(q, k, v, q_descale, k_descale, v_descale, quant_mode, *, p_scale=None, **options):
    require(quant_mode == 1 and p_scale is None and options["layout_kv"] == "PA_NZ", "MXFP8 in the layout PA_NZ")
    require(q.dtype == k.dtype == v.dtype == FP8, "8-bit floats")
    require(q_descale.dtype == k_descale.dtype == v_descale.dtype == torch.float8_e8m0fnu, "scales in E8M0")
    keys, values = (_by_position(cache.view(torch.uint8), "PA_NZ") for cache in (k, v))
    (tokens, heads, dim), (blocks, block_size, kv_heads) = q.shape, keys.shape[:3]
    require(heads <= min(256, 64 * kv_heads) and block_size in (64, 128, 256, 512, 1024), "head counts and block size")
    require(k.shape == v.shape == (blocks, kv_heads, dim // 32, block_size, 32), "the shape of the cache")
    require(k_descale.shape == (blocks, kv_heads, block_size // 16, dim // 64, 16, 2), "the keys' scales")
    require(v_descale.shape == (blocks, kv_heads, dim // 16, block_size // 64, 16, 2), "the values' scales")
    shapes = {"TND": (tokens, heads), "N2TGD": (kv_heads, tokens, heads // kv_heads)}
    require(q_descale.shape == (*shapes[options["layout_q_descale"]], dim // 64, 2), "the queries' scales")
    require(q_descale.is_contiguous(), "contiguous scales of the queries")
    q_scales, k_scales, v_scales = (each.view(torch.uint8) for each in (q_descale, k_descale, v_descale))

    def inputs(chosen):
        by_token = q_scales.transpose(0, 1) if options["layout_q_descale"] == "N2TGD" else q_scales
        queries = q.float().view(tokens, heads, -1, 32) * powers(by_token).reshape(tokens, heads, -1, 1)
        of_keys = powers(k_scales[chosen]).permute(0, 2, 4, 1, 3, 5).reshape(-1, block_size, kv_heads, dim // 32, 1)
        # A channel of the values has a scale for every 32 positions.
        of_values = powers(v_scales[chosen]).permute(0, 3, 5, 1, 2, 4).reshape(-1, block_size // 32, kv_heads, dim)
        found_keys, found_values = (cache[chosen].view(FP8).float() for cache in (keys, values))
        return queries.flatten(2), found_keys * of_keys, found_values.flatten(3) * of_values.repeat_interleave(32, 1)

    return _launch("quantized FlashAttn", q, keys.shape, torch.bfloat16, inputs, _softmax_in_fp8, **options)


def install():
    for name in ("cann_ops_transformer", "cann_ops_transformer.ops"):
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    for function in (flash_attn, flash_attn_metadata, quant_flash_attn, quant_flash_attn_metadata):
        setattr(module, function.__name__, function)
