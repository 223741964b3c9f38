"""The seam through which the self-check looks into an eager round, or changes it."""

from typing import TypeVar

from torch import Tensor

T = TypeVar("T")
Stage = tuple[str, int]  # the name of a tensor, and the index of its layer


class Observer:
    """A round calls these methods as it runs. Here they do nothing, so a captured graph has no trace of them."""

    def note(self, stage: Stage, x: Tensor) -> None:
        """Is shown each tensor [num_reqs, length, ...] that can be compared with vLLM's own draft module."""

    def rounded(self, x: T) -> T:
        """Returns what the round goes on with, for a tensor or a tuple that other kernels might round differently."""
        return x

    def picked(self, drafts: Tensor, first_step: int) -> Tensor:
        """Returns what the round goes on with, for the drafts [num_reqs, steps] that it has just picked."""
        return drafts


UNOBSERVED = Observer()
