"""Checks a set of int8 operators apart from the maths, and apart from the error that quantizing is meant to make."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from graph_proposer.round.derived import Derived
from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.ranks import RankGroup
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.rounding import Error, least_tolerance, relative_error

MAX_WEIGHTS = 1 << 22  # of a layer, that are copied for its check. The cache has taken the device's memory by now


def without_quantization(head: Head[HeadWeights], ranks: RankGroup) -> tuple[Head[HeadWeights], list[Dense]]:
    """The same head and kernels, but with plain products on the borrowed weights. And the layers that this concerns."""
    operators, layers = _scratch(head.operators), list[Dense]()

    def linear(dense: Dense) -> Layer:
        layers.append(dense)
        return Operators.linear(operators, dense)

    best = partial(Operators.linear_max, operators)
    vars(operators).update(linear=linear, linear_max=best, block_max=best, is_quantized=False)
    return type(head)(head.weights, operators, ranks), layers


def product_errors(operators: Operators, layers: Sequence[Dense]) -> Iterator[Error]:
    """One layer of each shape, on dequantized weights and inputs. int8 holds those exactly, so only a sum rounds."""
    generator = torch.Generator().manual_seed(0)
    for dense in {(each.weight.shape, each.bias is None): each for each in layers}.values():
        width = dense.weight.shape[1]
        weight, bias = dense.rows(0, max(64, MAX_WEIGHTS // width // 64 * 64))
        exact = _dequantized(weight)
        layer = _scratch(operators).linear(Dense(exact.to(weight), bias))
        for size in (1, 1 / 32):  # beside a small product, a bias stands out
            x = _dequantized(torch.randn(4, width, generator=generator) * size)
            expected = F.linear(x, exact, None if bias is None else bias.cpu().float())
            error = relative_error(layer(x.to(weight)[None])[0], expected)
            yield Error(f"an int8 product of {width} inputs", error, least_tolerance(weight.dtype))


def _scratch(operators: Operators) -> Operators:
    """Its copies of weights go when it does."""
    other = copy(operators)
    other.derived = Derived()
    return other


def _dequantized(rows: Tensor) -> Tensor:
    """Each row as whole numbers up to 127, times a power of two that float16 holds."""
    rows = rows.cpu().float()
    step = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rows / step).round() * step.log2().round().clamp(min=-14).exp2()
