"""Linear layers on the CPU kernels, over weights that are packed once. Inductor fuses the small operators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.round.attention.tail import PlainTail, Tail, TailShape
from graph_proposer.round.operators.portable import Dense, MaxLayer, Operators

MANY_ROWS = 128  # of a prompt. From here on arithmetic costs more than reading the weights
FEW_PRODUCTS = 1 << 14  # of one pair of matrices. Up to here a call to BLAS costs more than its arithmetic
MAX_INT8_INPUTS = (2**31 - 1) // 127**2  # so that no sum overflows int32


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` [rows, width] in int8, and the scale [rows, 1] of each row."""
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round().to(torch.int8), scale


class PackedLinear:
    """Call `repack` before its first use, and whenever the weights have changed."""

    def __init__(self, dense: Dense, int8: bool) -> None:
        self._dense = dense
        self._columns = len(dense.weight)
        if int8 and dense.weight.shape[1] > MAX_INT8_INPUTS:
            raise ValueError(
                f"A layer of the draft has {dense.weight.shape[1]} inputs, and the limit under int8 is "
                f"{MAX_INT8_INPUTS}. Drop speculator_options.quantization."
            )
        # A compiled graph is tied to the types of these tensors, so the weights' values must not decide the types.
        # float32 panels have room for any weights. But heads are published in 16 bits, so bfloat16 often loses nothing.
        # Packing then uses only the first half of the panels, which halves what a step reads, and sets `is_narrow`.
        panel, bfloat16_per_word = cpu_kernels().layout()
        if int8:
            stored, self._inputs_per_word = torch.int8, 4
        elif dense.weight.dtype == torch.bfloat16:
            stored, self._inputs_per_word = torch.bfloat16, bfloat16_per_word
        else:
            stored, self._inputs_per_word = dense.weight.dtype, 1
        depth = math.ceil(dense.weight.shape[1] / self._inputs_per_word)
        shape = (math.ceil(self._columns / panel), depth, panel * self._inputs_per_word)
        self.panels = torch.empty(shape, dtype=stored, device="cpu")  # as kernels/cpu/linear.h describes them
        self.is_narrow = torch.zeros(1, dtype=torch.bool, device="cpu")
        self.scales = torch.empty(self._columns, dtype=torch.float32, device="cpu") if int8 else None
        # Where the CPU multiplies bfloat16 natively, oneDNN does a prompt's arithmetic faster than float32 sums can.
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        self._prompts_to_torch = has_bfloat16 and dense.weight.dtype == torch.bfloat16 and not int8

    def repack(self) -> None:
        self.is_narrow.fill_(cpu_kernels().pack(self._dense.weight, self.panels, self.scales))

    def __call__(self, x: Tensor) -> Tensor:
        if self._prompts_to_torch and x.shape[-2] >= MANY_ROWS:
            return F.linear(x, *self._dense)
        rows, scale = self._rows(x)
        product: Tensor = cpu_kernels().packed_linear(rows, self.panels, self.is_narrow, self.scales, self._columns)
        if scale is not None:
            product = product * scale
        if self._dense.bias is not None:
            product = product + self._dense.bias
        return product.to(x.dtype).view(*x.shape[:-1], self._columns)

    def max(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._dense.bias is not None:
            return self(x).max(-1)
        rows, scale = self._rows(x)
        score, index = cpu_kernels().packed_linear_max(rows, self.panels, self.is_narrow, self.scales, self._columns)
        return (score if scale is None else score * scale[:, 0]).view(x.shape[:-1]), index.view(x.shape[:-1])

    def _rows(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        rows = x.flatten(0, -2)
        scale = None
        if self.scales is not None:
            rows, scale = quantize_rows(rows)
        if missing := -rows.shape[1] % self._inputs_per_word:
            rows = F.pad(rows, (0, missing))
        return rows.to(self.panels.dtype if self._inputs_per_word > 1 else torch.float32), scale


class ScreenedMax:
    """Finds a layer's exact maximum while reading little more than an int8 copy. kernels/cpu/screen.h says how."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self.copy = PackedLinear(Dense(weight), int8=True)

    @staticmethod
    def suits(dense: Dense) -> bool:
        """With AVX2 or AVX-512 it does no more arithmetic than a plain product, so it pays for any number of rows."""
        has_avx2 = bool(torch.cpu.get_capabilities().get("avx2"))
        return has_avx2 and dense.bias is None and dense.weight.shape[1] <= MAX_INT8_INPUTS

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x.flatten(0, -2).float()
        score, index = cpu_kernels().screened_max(rows, self._weight, self.copy.panels, self.copy.scales)
        return score.view(x.shape[:-1]), index.view(x.shape[:-1])


class CpuOperators(Operators):
    def __init__(self, *, int8: bool = False) -> None:
        super().__init__()
        self.is_quantized = int8

    def linear(self, dense: Dense) -> PackedLinear:
        layer = PackedLinear(dense, self.is_quantized)
        self.derived.follow(layer.repack)
        return layer

    def linear_max(self, dense: Dense) -> MaxLayer:
        if self.is_quantized or not ScreenedMax.suits(dense):
            return self.linear(dense).max
        screened = ScreenedMax(dense.weight)
        self.derived.follow(screened.copy.repack)
        return screened

    def tail(self, keys: Tensor, values: Tensor, shape: TailShape) -> Tail:
        return PlainTail.of_fresh(keys, values, shape, _matmul)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`. A small one is a sum of products, which Inductor fuses, and not a call to BLAS."""
    if left.shape[-2:].numel() * right.shape[-1] > FEW_PRODUCTS:
        return left @ right
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
