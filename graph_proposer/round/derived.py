"""Copies of weights, such as packed or quantized ones."""

from collections.abc import Callable

import torch
from torch import Tensor


class Derived:
    """Every copy that one draft computes from its weights.

    A graph reads a copy by its address. So a copy is refreshed in place, and its layout cannot depend on its values.
    """

    def __init__(self) -> None:
        self._updates: list[Callable[[], object]] = []

    def follow(self, update: Callable[[], object]) -> None:
        """Calls `update` now and at each refresh. Updates keep their order, so a copy may be made from a copy."""
        update()
        self._updates.append(update)

    def copy(self, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the result of `compute`, which each refresh computes again and copies into the same tensor."""
        tensor = compute()
        self._updates.append(lambda: tensor.copy_(compute()))
        return tensor

    @torch.inference_mode()
    def refresh(self) -> None:
        for update in self._updates:
            update()
