"""Lets int8 products be checked apart from the maths, and apart from the error that quantizing is meant to make."""

from collections.abc import Iterator, Sequence
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.attention.tail import Tail, TailShape
from graph_proposer.round.derived import Derived
from graph_proposer.round.fresh import Fresh, RoundInputs
from graph_proposer.round.operators.portable import Dense, Layer, Normed, Operators
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.rotary import Rotary
from graph_proposer.selfcheck.rounding import Error, least_tolerance, relative_error

# At most this many weights of a layer are copied for its check, since the cache has taken the device's memory by now.
MAX_WEIGHTS = 1 << 22


class Unquantized(Operators):
    """A device's operators, except that each product is plain torch's, on the borrowed weights."""

    def __init__(self, kernels: Operators) -> None:
        super().__init__()
        self.joins_qkv = kernels.joins_qkv
        self.layers: list[Dense] = []  # those that `kernels` would have quantized
        self._kernels = kernels

    def linear(self, dense: Dense) -> Layer:
        self.layers.append(dense)
        return super().linear(dense)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._kernels.rms_norm(x, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return self._kernels.add_rms_norm(x, residual, weight, eps)

    def joined_norms(self, left: Normed, right: Normed, eps: float) -> Tensor:
        return self._kernels.joined_norms(left, right, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self._kernels.swiglu(gate_up)

    def rotary(self, table: Tensor, interleaved: bool) -> Rotary:
        return self._kernels.rotary(table, interleaved)

    def tail(self, keys: Tensor, values: Tensor, shape: TailShape) -> Tail:
        return self._kernels.tail(keys, values, shape)

    def unpack(self, inputs: RoundInputs, shift: int) -> Fresh:
        return self._kernels.unpack(inputs, shift)

    def embed_shard(self, tokens: Tensor, table: Tensor, start: int, size: int) -> Tensor:
        return self._kernels.embed_shard(tokens, table, start, size)

    def best_of_ranks(self, ranks: RankGroup, score: Tensor, index: Tensor, start: int, last: int) -> Tensor:
        return self._kernels.best_of_ranks(ranks, score, index, start, last)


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
