"""How far two honest runs may differ. That depends on the model, its input and the kernels, so it is measured.

A run is repeated with its tensors perturbed in their last bit, as other kernels would leave them. Whatever magnifies
rounding, such as sharp attention, outliers or a layer that quantizes its input, magnifies the perturbing as much.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

PERTURBED_RUNS = 3
HEADROOM = 5  # over the largest change that perturbing made, for kernels that round more often than we perturb
NEARLY_UNRELATED = 0.8  # unrelated tensors differ by 1.4, so that headroom ends here
LEAST_HEADROOM = 1.5  # past it. Where perturbing alone can turn attention to another key, so can an honest kernel


class Error(NamedTuple):
    name: str
    size: float
    tolerance: float


def first_fault(errors: Iterable[Error]) -> str | None:
    return next((f"{name} off by {size:.2g}" for name, size, tolerance in errors if size > tolerance), None)


def needs_measuring(errors: Iterable[Error]) -> bool:
    """Measuring only ever widens a tolerance, so a run that passes as it is can do without."""
    return first_fault(errors) is not None


def least_tolerance(dtype: torch.dtype) -> float:
    """An error this small passes unmeasured. Some devices multiply float32 with the precision of float16."""
    return 0.3 if dtype == torch.int8 else max(5e-3, 2 * torch.finfo(dtype).eps)


def tolerance_for(rounding: float) -> float:
    """From the largest change that perturbing made."""
    return max(min(HEADROOM * rounding, NEARLY_UNRELATED), LEAST_HEADROOM * rounding)


def widened(errors: Iterable[Error], perturbed: Iterable[Iterable[Error]]) -> list[Error]:
    """`perturbed` has the same errors for each perturbed run. One that overflowed says nothing."""
    result = []
    for error, *changes in zip(errors, *perturbed, strict=True):
        rounding = max((change.size for change in changes if change.size < torch.inf), default=0)
        result.append(error._replace(tolerance=max(error.tolerance, tolerance_for(rounding))))
    return result


class Perturb:
    """Moves each number by up to half a step of `dtype`. Every rank draws the same, and no other generator moves."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, x: Any) -> Any:
        """A tensor, or a tuple with some."""
        if isinstance(x, tuple):
            return getattr(type(x), "_make", tuple)(map(self, x))
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1):
            return x
        wide = x.float()
        step = wide.abs().amax(-1, True) / 127 if self._dtype == torch.int8 else wide * torch.finfo(self._dtype).eps
        noise = torch.rand(x.shape, generator=self._generator, dtype=torch.float32, device="cpu") - 0.5
        return (wide + step * noise.to(x.device)).to(x.dtype)


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """[rows]: relative errors. A row that is small beside the others is held to their scale.

    Large models have a few channels that dwarf the rest. Those are scaled down, or they would hide any fault.
    """
    found, expected = found.cpu().flatten(1).float(), expected.cpu().flatten(1).float()
    channels = expected.square().mean(0).sqrt()
    scale = channels.clamp(min=max(3 * channels.median().item(), channels.max().item() / 1000, 1e-30))
    norms = (expected / scale).norm(dim=1)
    errors: Tensor = ((found - expected) / scale).norm(dim=1) / norms.clamp(min=max(norms.mean().item(), 1e-30))
    return errors.nan_to_num(torch.inf, torch.inf)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row."""
    return row_errors(found, expected).max().item()
