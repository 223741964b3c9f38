"""CPU kernels for the operators of W8A8 layers and of the MXFP8 cache, with the limits in torch_npu's documentation."""

import torch

from tests.ascend.support.kernels import HALF, add_rms_norm, require

FP8 = torch.float8_e4m3fn
NUMBER_OF_FP8, _NUMBER_OF_INT8 = 24, 1  # a schema's `int` takes a dtype as torch's number for it
_library = torch.library.Library("npu", "IMPL")


def powers(exponents):
    """E8M0, in which 255 is NaN."""
    return torch.where(exponents == 255, torch.nan, torch.exp2(exponents.float() - 127))


def _to_fp8(x):
    return x.clamp(-448, 448).to(FP8)


def dynamic_mx_quant(x, *, dst_type):
    """By the OCP's rule, which puts a group's largest element in the format's highest octave."""
    require(x.dtype in HALF and dst_type == NUMBER_OF_FP8 and x.shape[-1] % 64 == 0, "half to E4M3, in groups of 32")
    groups = x.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1).log2().floor() - 8 + 127).clamp(0, 254).nan_to_num(255).to(torch.uint8)
    return _to_fp8(groups / powers(exponents)[..., None]).flatten(-2).contiguous(), exponents.unflatten(-1, (-1, 2))


def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    require(zero_points is None and (dtype, axis, div_mode) == (NUMBER_OF_FP8, -1, False), "a product, to E4M3")
    require(x.dtype in HALF and scales.dtype == x.dtype and scales.shape == x.shape[-1:], "one scale a channel")
    return _to_fp8(x.float() * scales.float()).contiguous()


def dynamic_quant(x, *, dst_type=_NUMBER_OF_INT8):
    require(x.dtype in HALF and x.dim() >= 2 and dst_type == _NUMBER_OF_INT8, "rows of half, to int8")
    scales = x.float().abs().amax(-1).clamp(min=1e-30) / 127
    return (x / scales[..., None]).round().to(torch.int8), scales


def add_rms_norm_dynamic_quant(x1, x2, gamma, *, output_mask, epsilon=1e-6):
    normed, _, total = add_rms_norm(x1, x2, gamma, epsilon)
    quantized, scales = dynamic_quant(normed)
    return quantized, torch.empty(0), total, scales, torch.empty(0)


def quant_matmul(x, weight, scale, *, pertoken_scale, output_dtype):
    require(x.dtype == weight.dtype == torch.int8 and x.dim() == 2, "a matrix of int8 by another")
    require(scale.shape == weight.shape[1:] and pertoken_scale.shape == x.shape[:1], "a scale a channel and a token")
    dtype = {5: torch.float16, 15: torch.bfloat16}[output_dtype]
    return (x.float() @ weight.float() * scale.float() * pertoken_scale[:, None]).to(dtype)


def register():
    for kernel in (dynamic_mx_quant, quantize, dynamic_quant, add_rms_norm_dynamic_quant, quant_matmul):
        _library.impl(f"npu_{kernel.__name__}", kernel, "CPU")
