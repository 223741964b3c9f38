"""CPU kernels for the operators that vllm-ascend's latent attention launches, unquantized and in the plain layout."""

import torch

from tests.ascend.support import kernels

_library = torch.library.Library("npu", "IMPL")


def interleave_rope(x, cos, sin):
    """Neighbours turn together, and the result has the even dimensions first."""
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


def norm_rope_and_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, *, epsilon=1e-5, cache_mode="Norm", **_):
    kernels.require(cache_mode == "PA", "a paged cache in the plain layout")
    latent = kernels.rms_norm(kv[..., : len(gamma)].contiguous(), gamma, epsilon)[0]
    rotated, live = interleave_rope(kv[..., len(gamma) :], cos, sin), index >= 0
    for cache, rows in ((k_cache, rotated), (ckv_cache, latent)):
        cache[index[live] // cache.shape[1], index[live] % cache.shape[1]] = rows[live, 0]
    return k_cache, ckv_cache, rotated, latent


def _attend(query, keys, values, scale):
    """Causal, with the queries last. All are [heads, positions, dim]."""
    scores = query.float() @ keys.float().mT * scale
    hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(keys.shape[1] - query.shape[1] + 1)
    scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ values.float(), scores.logsumexp(-1)


def prompt_attention(query, key, value, *, query_rope=None, key_rope=None, **options):
    if query_rope is None:
        return kernels.attention(query, key, value, **options)
    ends = list(options["actual_seq_lengths"])
    kernels.require(options["sparse_mode"] == 3 and ends == list(options["actual_seq_lengths_kv"]), "whole prompts")
    tensors = [x.transpose(0, 1) for x in (torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1), value)]
    parts = [_attend(*(x[:, a:b] for x in tensors), options["scale"]) for a, b in zip([0, *ends], ends, strict=False)]
    out, lse = (torch.cat(each, 1).transpose(0, 1) for each in zip(*parts, strict=True))
    return out.to(query.dtype).contiguous(), lse[..., None].contiguous()


def decode_attention(query, key, value, *, query_rope, key_rope, block_table, softmax_scale, input_layout, **options):
    kernels.require(input_layout == "TND_NTD" and options["sparse_mode"] == 3, "causal, in the layout TND_NTD")
    ends, query = list(options["actual_seq_qlen"]), torch.cat([query, query_rope], -1).transpose(0, 1)
    out = query.new_zeros(*query.shape[:2], value.shape[-1])
    for table, start, end, length in zip(block_table, [0, *ends], ends, options["actual_seq_kvlen"], strict=False):
        blocks = table[: -(-length // options["block_size"])]
        latent, rotated = (cache[blocks].flatten(0, 2)[None, :length] for cache in (key, key_rope))
        out[:, start:end] = _attend(query[:, start:end], torch.cat([latent, rotated], -1), latent, softmax_scale)[0]
    return out, torch.zeros(1)


def decode_attention_out(*args, out, workspace=None, **options):
    out[0].copy_(decode_attention(*args, **options)[0])
    return tuple(out)


def transposed_product(x, weight, *, perm_y):
    return (x.float() @ weight.float()).permute(perm_y).to(x.dtype).contiguous()


KERNELS = {
    "npu_interleave_rope": interleave_rope,
    "npu_kv_rmsnorm_rope_cache": norm_rope_and_cache,
    "npu_fused_infer_attention_score": prompt_attention,
    "npu_fused_infer_attention_score_v2": decode_attention,
    "npu_fused_infer_attention_score_v2.out": decode_attention_out,
    "_npu_fused_infer_attention_score_v2_get_max_workspace": kernels.attention_workspace,
    "npu_transpose_batchmatmul": transposed_product,
}


def register():
    for name, kernel in KERNELS.items():
        _library.impl(name, kernel, "CPU", allow_override=True)
