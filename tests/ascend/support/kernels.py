"""CPU kernels under torch_npu's real operator schemas.

The vendor's shape functions check almost nothing, so each kernel refuses what its operator's documentation rules out.
The dispatcher leaves out arguments that equal their default, and an argument that a kernel does not know raises.
"""

from importlib import import_module

import torch
import torch.nn.functional as F

from tests.ascend.support import expert_kernels

HALF = torch.float16, torch.bfloat16
FLOAT = *HALF, torch.float32
CUBE_CORES = 20
BAND_TILE = 512
after_split = {}  # layout -> a fault to plant in the `lse` of a call that a device would split among its cores
_library, _ge_library = (torch.library.Library(namespace, "IMPL") for namespace in ("npu", "air"))


class LimitError(RuntimeError):
    pass


def require(condition, limit):
    if not condition:
        raise LimitError(limit)


def attention(
    query, key, value, *, num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0, block_size=0,
    block_table=None, actual_seq_lengths=None, actual_seq_lengths_kv=None, atten_mask=None, sparse_mode=0,
    softmax_lse_flag=False, pre_tokens=2**31 - 1, next_tokens=2**31 - 1,
):  # fmt: skip
    """BSND at one query a row, by the documentation. TND by CANN's tiling and kernel source, which allow more."""
    kv_heads, (*_, heads, dim) = num_key_value_heads or num_heads, query.shape
    lengths = actual_seq_lengths_kv
    has_heads_first = block_table is not None and key.dim() == 4
    require(query.dtype in HALF and query.dtype == key.dtype == value.dtype, "one dtype, float16 or bfloat16")
    require(key.shape == value.shape and key.numel() < 2**31, "keys and values of one shape, under 2 ** 31 elements")
    require(heads == num_heads <= 256 and heads % kv_heads == 0 and heads <= 64 * kv_heads, "head counts")
    require(lengths is not None and min(lengths) >= 0, "a length for each row")
    require(sparse_mode == 4 or pre_tokens >= max(lengths), "a window in band mode only")
    if input_layout == "BSND":
        require(query.dim() == 4 and query.shape[1] == 1 and block_table is not None, "one query a row, paged")
        require(all(tensor.is_contiguous() for tensor in (query, key, value)), "contiguous")
        require(max(lengths) <= 262_144, "contexts of at most 262,144")
        require(dim <= 512, "a head size of at most 512")
        require(atten_mask is None and sparse_mode == 0, "no mask at one query a row")
        ends = list(range(1, len(query) + 1))
        is_split = len(ends) * kv_heads < CUBE_CORES and max(lengths) > 2 * 8192
    else:
        require(input_layout == "TND" and query.dim() == 3, "the layout BSND or TND")
        require(dim <= 256, "a head size of at most 256 in TND")
        require(block_table is None or key[0].is_contiguous(), "a cache that is strided in its blocks alone")
        require(len(key) * key.stride(0) <= 2**32, "offsets into the cache that fit 32 bits")
        ends = list(actual_seq_lengths)
        share = len(ends) * kv_heads / CUBE_CORES
        is_split = share <= 0.8 and max(lengths) >= (1024 if share <= 0.4 else 512 * CUBE_CORES)
        require(ends[-1] == len(query) and ends == sorted(ends), "query lengths that are cumulative and end at T")
        require((sparse_mode, atten_mask is None) in ((0, True), (3, False), (4, False)), "a mask in modes 3 and 4")
        require(atten_mask is None or atten_mask.shape == (2048, 2048), "a mask of 2048 by 2048")
    require(len(lengths) == len(ends), "one length a row")
    if block_table is not None:
        if has_heads_first:
            require(input_layout == "TND", "heads before positions in TND only")
            require(key.shape[1:] == (kv_heads, block_size, dim), "a cache [blocks, kv_heads, block_size, dim]")
            key, value = key.transpose(1, 2), value.transpose(1, 2)
        else:
            require(key.shape[1:] == (block_size, kv_heads * dim), "a cache [blocks, block_size, kv_heads * dim]")
        require(0 < block_size <= 512 and block_size % 16 == 0, "a block size that is a multiple of 16, up to 512")
        require(kv_heads * dim <= 65_535, "at most 65,535 elements a position")
        require(block_table.dtype == torch.int32 and block_table.is_contiguous(), "a contiguous int32 block table")
        require(block_table.dim() == 2 and len(block_table) >= len(ends), "one row of the block table a row")
        require(input_layout == "TND" or len(block_table) == len(ends), "one row of the block table a row")
        require(block_table.shape[1] * block_size >= max(lengths), "a block table that covers the longest row")

    queries = query.reshape(-1, kv_heads, heads // kv_heads, dim).float()
    # An empty row is undefined, so it gets the worst.
    out, lse = torch.full_like(queries, torch.nan), torch.full(queries.shape[:3], torch.inf)
    for row, (start, end, length) in enumerate(zip([0, *ends], ends, lengths, strict=False)):
        if block_table is None:  # here the lengths are cumulative too
            keys, values = (rows[lengths[row - 1] if row else 0 : length] for rows in (key, value))
        else:
            blocks = block_table[row, : -(-length // block_size)]
            require(((blocks >= 0) & (blocks < len(key))).all(), "block ids inside the cache")
            keys, values = (cache[blocks].reshape(-1, kv_heads, dim)[:length] for cache in (key, value))
        if sparse_mode == 4:  # it skips whole tiles before the band, and multiplies the masked slots of the others
            skipped = max(0, len(keys) - (end - start) - pre_tokens) // BAND_TILE * BAND_TILE
            keys, values = keys[skipped:], values[skipped:]
        if len(keys):
            scores = torch.einsum("qhgd,shd->hgqs", queries[start:end], keys.float()) * scale
            if sparse_mode == 3:
                hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(len(keys) - (end - start) + 1)
                scores = scores.masked_fill(hidden, -torch.inf)
            elif sparse_mode == 4:  # the last query is level with the last key
                behind = torch.arange(len(keys) - (end - start), len(keys))[:, None] - torch.arange(len(keys))
                scores = scores.masked_fill((behind > pre_tokens) | (-behind > next_tokens), -torch.inf)
            out[start:end] = torch.einsum("hgqs,shd->qhgd", scores.softmax(-1), values.float())
            lse[start:end] = scores.logsumexp(-1).permute(2, 0, 1)
    if is_split and input_layout in after_split:
        after_split[input_layout](lse)
    lse = lse.view(-1, heads, *[1] * (query.dim() - 2)) if softmax_lse_flag else torch.zeros(1)
    return out.view(query.shape).to(query.dtype), lse


def ge_attention(query, key, value, *, actual_seq_lengths_kv, **options):
    require(actual_seq_lengths_kv.dtype == torch.int64, "int64 lengths on the device")
    return attention(query, key, value, actual_seq_lengths_kv=actual_seq_lengths_kv.tolist(), **options)


def workspace_bytes(heads, dim):
    """For the worst lengths, by CANN's tiling of the TND layout."""
    library = 16 << 20
    pipeline = CUBE_CORES * 3 * 128 * 512 * (4 + 2 + 4 + 4)  # three stages of four buffers
    splits = 2 * CUBE_CORES * 128 * heads * (dim + 1) * 4
    return library + pipeline + splits


def attention_workspace(query, key, value, **options):
    """torch_npu takes the number of bytes for a number of elements. On a CPU, pages never written take no memory."""
    return torch.empty(workspace_bytes(*query.shape[-2:]), dtype=query.dtype)


def attention_out(query, key, value, *, out, workspace=None, **options):
    require(workspace is None or workspace.nbytes >= workspace_bytes(*query.shape[-2:]), "a large enough workspace")
    result, lse = attention(query, key, value, **options)
    require(out[0].shape == result.shape and out[0].dtype == result.dtype, "an output like the query")
    out[0].copy_(result)
    if options.get("softmax_lse_flag"):
        require(out[1].shape == lse.shape and out[1].dtype == torch.float32, "a float32 lse of the full shape")
        out[1].copy_(lse)
    return tuple(out)


def scatter(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    """Strided caches and slot -1 are outside the documentation, but vllm-ascend passes both."""
    if cache_mode == "PA_NZ":
        require(key.dtype == torch.int8 and key_cache.dim() == 5, "in PA_NZ, the default mode, a cache of 5 dimensions")
        key_cache, value_cache = (cache.permute(0, 3, 1, 2, 4) for cache in (key_cache, value_cache))
        rows = key.shape[1], key.shape[2] // 32, 32
    else:
        require(cache_mode == "Norm" and key.dtype in FLOAT, "floating rows in the mode Norm")
        rows = key.shape[1:]
    require({value.dtype, key_cache.dtype, value_cache.dtype} == {key.dtype}, "one dtype")
    require(all(tensor.is_contiguous() for tensor in (key, value, slot_mapping)), "contiguous rows and slots")
    require(key.dim() == 3 and key.shape == value.shape, "rows [tokens, kv_heads, dim]")
    require(key_cache.shape == value_cache.shape and key_cache.shape[2:] == rows, "caches of such rows")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "int32 or int64 slots")
    require(slot_mapping.shape == key.shape[:1], "one slot a row")
    blocks, block_size = key_cache.shape[:2]
    require(((slot_mapping >= -1) & (slot_mapping < blocks * block_size)).all(), "slots inside the cache")
    kept = slot_mapping >= 0
    slots = slot_mapping[kept]
    require(len(slots.unique()) == len(slots), "no repeated slot")
    key_cache[slots // block_size, slots % block_size] = key[kept].view(-1, *rows)
    value_cache[slots // block_size, slots % block_size] = value[kept].view(-1, *rows)


def rms_norm(x, gamma, epsilon=1e-6):
    require(x.dtype in FLOAT and x.dtype == gamma.dtype, "one floating dtype")
    require(2 <= x.dim() <= 8 and gamma.shape == x.shape[-1:], "2 to 8 dimensions, and a weight for the last")
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * scale * gamma).to(x.dtype), scale


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require(x1.shape == x2.shape and x1.dtype == x2.dtype, "terms of one shape and dtype")
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def rotary_mul(x, r1, r2, rotary_mode="half"):
    require(x.dtype in FLOAT and x.dtype == r1.dtype == r2.dtype, "one floating dtype")
    require(x.dim() == 4 and rotary_mode == "half", "4 dimensions, rotated by halves")
    rows, length, heads, dim = x.shape
    require(dim % 2 == 0 and dim < 896, "an even head size under 896")
    require(rows < 1000 and heads < 1000, "fewer than 1,000 rows and heads")
    require(r1.shape == r2.shape and r1.shape in ((1, length, 1, dim), (rows, length, 1, dim)), "full-width tables")
    first, second = x.float().chunk(2, -1)
    return (x.float() * r1 + torch.cat([-second, first], -1) * r2).to(x.dtype)


def swiglu(x, dim=-1):
    require(x.dtype in FLOAT and x.is_contiguous(), "a contiguous floating input")
    require(x.shape[dim] % 2 == 0, "an even width")
    gate, up = x.float().chunk(2, dim)
    return (F.silu(gate) * up).to(x.dtype)


def int8_matmul(x, weight, antiquant_scale, offset=None, quant_scale=None, quant_offset=None, bias=None):
    require(offset is None and quant_scale is None and quant_offset is None, "symmetric weights, a floating output")
    require(x.dtype in HALF and antiquant_scale.dtype == x.dtype and weight.dtype == torch.int8, "half by int8")
    require(x.dim() == weight.dim() == 2 and x.shape[1] == len(weight), "shapes [M, K] and [K, N]")
    require(max(weight.shape) <= 65_535, "K and N of at most 65,535")
    require(antiquant_scale.shape == weight.shape[1:], "one scale a channel")
    bias_dtype = torch.float32 if x.dtype == torch.bfloat16 else torch.float16
    require(bias is None or (bias.dtype == bias_dtype and bias.is_contiguous()), f"a contiguous bias of {bias_dtype}")
    return (x.float() @ (weight.float() * antiquant_scale) + (0 if bias is None else bias)).to(x.dtype)


KERNELS = {
    "npu_fused_infer_attention_score": attention,
    "npu_fused_infer_attention_score.out": attention_out,
    "_npu_fused_infer_attention_score_get_max_workspace": attention_workspace,
    "npu_scatter_pa_kv_cache": scatter,
    "npu_rms_norm": rms_norm,
    "npu_add_rms_norm": add_rms_norm,
    "npu_rotary_mul": rotary_mul,
    "npu_swiglu": swiglu,
    "npu_weight_quant_batchmatmul": int8_matmul,
}


def register():
    for name, kernel in (KERNELS | expert_kernels.KERNELS).items():
        _library.impl(name, kernel, "CPU")
    import_module("torchair.ops._npu_fused_infer_attention_score")  # its own CPU kernel only raises
    _ge_library.impl("npu_fused_infer_attention_score", ge_attention, "CPU", allow_override=True)
