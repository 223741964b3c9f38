"""The one rule for how far two correct computations of a tensor may differ.

An error up to `least_tolerance` always passes. Where both sides take one step from the very same input, as in a pick
or an int8 product, no more is allowed.

Over several steps, rounding is magnified by sharp attention, by outliers and by layers that quantize their input. That
depends on the model and its input, so it is measured: one side runs again with its tensors perturbed in their last bit,
as other kernels would leave them. The tolerance is then widened to a multiple of the change that this makes.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T")

PERTURBED_RUNS = 3
# An error may be this many times the measured change, since kernels round in more places than we perturb.
HEADROOM = 5
# Unrelated tensors differ by 1.4, so that headroom ends here.
NEARLY_UNRELATED = 0.8
# This smaller headroom has no end. If perturbing alone turns attention to another key, so may a correct kernel.
LEAST_HEADROOM = 1.5


class Error(NamedTuple):
    name: str  # of what was compared, for the log
    size: float
    tolerance: float


def first_fault(errors: Iterable[Error]) -> str | None:
    """Returns a description of the first error that is above its tolerance, if there is one."""
    return next((f"{name} off by {size:.2g}" for name, size, tolerance in errors if size > tolerance), None)


def needs_measuring(errors: Iterable[Error]) -> bool:
    """Whether to measure rounding. That only ever widens a tolerance, so it is needless if all errors pass."""
    return first_fault(errors) is not None


def least_tolerance(dtype: torch.dtype) -> float:
    """Returns the error that always passes. Some devices multiply float32 with the precision of float16."""
    return 0.3 if dtype == torch.int8 else max(5e-3, 2 * torch.finfo(dtype).eps)


def widened(errors: Iterable[Error], perturbed: Iterable[Iterable[Error]]) -> list[Error]:
    """Returns the errors with measured tolerances. `perturbed` has the same list of errors for each perturbed run."""
    result = []
    for error, *changes in zip(errors, *perturbed, strict=True):
        # A run that overflowed says nothing about rounding.
        largest = max((change.size for change in changes if change.size < torch.inf), default=0)
        measured = max(min(HEADROOM * largest, NEARLY_UNRELATED), LEAST_HEADROOM * largest)
        result.append(error._replace(tolerance=max(error.tolerance, measured)))
    return result


class Perturb:
    """Moves each number by up to half the spacing of `dtype`.

    It has a generator of its own, so every rank draws the same noise, and no request's sampling is affected.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, x: T) -> T:
        """Returns a perturbed copy of a floating-point tensor, or of a tuple with some. All else is left as it is."""
        if isinstance(x, tuple):
            rebuild = getattr(type(x), "_make", tuple)  # a named tuple keeps its type
            return cast(T, rebuild(self(each) for each in x))
        if isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1:
            return cast(T, self._perturbed(x))
        return x

    def _perturbed(self, x: Tensor) -> Tensor:
        wide = x.float()
        if self._dtype == torch.int8:
            spacing = wide.abs().amax(-1, keepdim=True) / 127
        else:
            spacing = wide * torch.finfo(self._dtype).eps
        noise = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu") - 0.5
        return (wide + spacing * noise.to(x.device)).to(x.dtype)


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns the relative error [rows] of each row. A row that is smaller than the mean is measured against the mean.

    Large models have a few channels that dwarf the rest. Those channels are scaled down, or they would hide any fault.
    """
    found = found.cpu().flatten(1).float()
    expected = expected.cpu().flatten(1).float()
    channels = expected.square().mean(0).sqrt()
    scale = channels.clamp(min=max(3 * channels.median().item(), channels.max().item() / 1000, 1e-30))
    norms = (expected / scale).norm(dim=1)
    errors: Tensor = ((found - expected) / scale).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Returns the relative error of the worst row."""
    return row_errors(found, expected).max().item()
