"""The operators that a device may have its own kernels for. These are the portable ones."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.derived import Derived

Layer = Callable[[Tensor], Tensor]
# The largest of a layer's outputs, and its index.
MaxLayer = Callable[[Tensor], tuple[Tensor, Tensor]]


class Dense(NamedTuple):
    """A linear layer's tensors, in a plain format that may be sliced."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None

    def rows(self, start: int, stop: int | None = None) -> "Dense":
        return Dense(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])


class Operators:
    """One instance serves one draft."""

    is_quantized = False  # whether `linear` rounds the weights

    def __init__(self) -> None:
        self.derived = Derived()  # any copy of a weight is made through this, so that it follows a reload

    def linear(self, dense: Dense) -> Layer:
        """Called once a layer, at load: the place to repack weights."""
        return partial(F.linear, weight=dense.weight, bias=dense.bias)

    def linear_max(self, dense: Dense) -> MaxLayer:
        """For the output layer, whose logits a kernel need not store."""
        linear = self.linear(dense)
        return lambda x: linear(x).max(-1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The normed sum, and the sum."""
        total = x + residual
        return self.rms_norm(total, weight, eps), total

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate x [num_reqs, length, heads, dim] by halves. `cos` and `sin` are [num_reqs, length, 1, dim]."""
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up
