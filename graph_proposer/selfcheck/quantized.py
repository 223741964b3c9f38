"""Lets int8 products be checked apart from the maths, and apart from the error that quantizing is meant to make."""

from collections.abc import Iterator, Sequence
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.derived import Derived
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.selfcheck.rounding import Error, least_tolerance, relative_error

# At most this many weights of a layer are copied for its check, since the cache has taken the device's memory by now.
MAX_WEIGHTS = 1 << 22
# The methods of Operators that multiply by no layer's weights.
_NOT_PRODUCTS = (
    "rms_norm", "add_rms_norm", "joined_norms", "swiglu", "rotary", "tail", "unpack", "embed_shard", "best_of_ranks",
    "best_of_logits", "sliding_context", "gated", "sum",
)  # fmt: skip


class Unquantized(Operators):
    """A device's operators, except that each product is plain torch's, on the borrowed weights."""

    def __init__(self, kernels: Operators) -> None:
        super().__init__()
        self.joins_qkv = kernels.joins_qkv
        self.layers: list[Dense] = []  # those that `kernels` would have quantized
        for name in _NOT_PRODUCTS:
            setattr(self, name, getattr(kernels, name))

    def linear(self, dense: Dense) -> Layer:
        self.layers.append(dense)
        return super().linear(dense)


def product_errors(operators: Operators, layers: Sequence[Dense]) -> Iterator[Error]:
    """Yields the errors of one layer of each shape. int8 holds the weights and inputs exactly, so only sums round."""
    generator = torch.Generator().manual_seed(0)
    by_shape = {(dense.weight.shape, dense.bias is None): dense for dense in layers}
    for dense in by_shape.values():
        width = dense.weight.shape[1]
        weight, bias = dense.rows(0, max(64, MAX_WEIGHTS // width // 64 * 64))
        exact = _exact_in_int8(weight)
        scratch = copy(operators)
        scratch.derived = Derived()  # so that the serving operators do not keep this layer's packed copy
        layer = scratch.linear(Dense(exact.to(weight), bias))
        for size in (1, 1 / 32):  # a wrong bias stands out beside a small product
            x = _exact_in_int8(torch.randn(4, width, generator=generator) * size)
            expected = F.linear(x, exact, None if bias is None else bias.cpu().float())
            error = relative_error(layer(x.to(weight)[None])[0], expected)
            yield Error(f"an int8 product of {width} inputs", error, least_tolerance(weight.dtype))


def _exact_in_int8(rows: Tensor) -> Tensor:
    """Returns each row as whole numbers up to 127, times a power of two that float16 holds."""
    rows = rows.cpu().float()
    spacing = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rows / spacing).round() * spacing.log2().round().clamp(min=-14).exp2()
