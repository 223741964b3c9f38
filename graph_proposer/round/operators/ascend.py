"""Ascend's fused operators. Each is one launch where the portable one takes up to eight."""

import torch
import torch_npu
from torch import Tensor

from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.rotary import Rotary

_MAX_INT8_SIDE = 65_535
_MAX_ROTARY_HEADS = 999
_MAX_ROTARY_DIM = 894


class AscendRotary(Rotary):
    def _rotate_halves(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if x.shape[2] > _MAX_ROTARY_HEADS or x.shape[3] > _MAX_ROTARY_DIM:
            return super()._rotate_halves(x, cos, sin)
        # All requests are passed as one sequence, because the operator takes fewer than 1,000 sequences.
        rotated: Tensor = torch_npu.npu_rotary_mul(*(part.flatten(0, 1)[None].contiguous() for part in (x, cos, sin)))
        return rotated.view(x.shape)


class AscendOperators(Operators):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed: Tensor = torch_npu.npu_rms_norm(x.contiguous(), weight, eps)[0]
        return normed

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, _, total = torch_npu.npu_add_rms_norm(x.contiguous(), residual.contiguous(), weight, eps)
        return normed, total

    def rotary(self, table: Tensor, interleaved: bool) -> Rotary:
        return AscendRotary(table, interleaved)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        activated: Tensor = torch_npu.npu_swiglu(gate_up.contiguous())
        return activated


class AscendInt8Operators(AscendOperators):
    """Keeps weights in int8, with a scale for each output, which halves what a step reads. Activations stay wide."""

    is_quantized = True

    def linear(self, dense: Dense) -> Layer:
        weight, bias = dense
        if weight.dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"int8 on Ascend needs a float16 or bfloat16 model, not {weight.dtype}.")
        if max(weight.shape) > _MAX_INT8_SIDE:  # an output layer over the target's whole vocabulary
            return super().linear(dense)
        scale = self.derived.copy(lambda: _row_scales(weight))
        packed = self.derived.copy(lambda: _quantized(weight, scale))
        # Beside bfloat16 the operator wants its bias in float32.
        if bias is not None and weight.dtype == torch.bfloat16:
            bias = self.derived.copy(bias.float)

        def multiply(x: Tensor) -> Tensor:
            product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
                x.flatten(0, -2).contiguous(), packed, scale, bias=bias
            )
            return product.view(*x.shape[:-1], -1)

        return multiply


def _row_scales(weight: Tensor) -> Tensor:
    # The floor is for rows of zeros, which pad a vocabulary.
    return (weight.abs().max(1).values / 127).clamp(min=torch.finfo(torch.float16).tiny)


def _quantized(weight: Tensor, scale: Tensor) -> Tensor:
    """Returns int8 [in, out], as vllm-ascend stores its own. It works in parts, to keep the float32 copy small."""
    parts = zip(weight.split(4096), scale.float()[:, None].split(4096), strict=True)
    return torch.cat([(rows / by).round().clamp(-127, 127).to(torch.int8) for rows, by in parts]).t().contiguous()
