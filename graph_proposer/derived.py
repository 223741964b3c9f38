"""Copies of weights, such as packed or quantized ones, and how they learn that their source has changed."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn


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
        tensor = compute()
        self._updates.append(lambda: tensor.copy_(compute()))
        return tensor

    @torch.inference_mode()
    def refresh(self) -> None:
        for update in self._updates:
            update()


class WeightWatch:
    """Notices that weights were loaded. vLLM tells nobody when a framework calls a model's `load_weights`.

    A model may outlive its engine, so what is left on it refers to this object alone.
    """

    def __init__(self, *models: nn.Module) -> None:
        self._has_changed = False
        for module in {module for model in models for module in model.modules()}:
            module.register_load_state_dict_post_hook(lambda *_: self.notify())
            if hasattr(module, "load_weights"):
                self.wrap(module, "load_weights")

    def wrap(self, owner: object, method: str) -> None:
        """Each call of `method` now counts as a change. The owner's own method still runs, if it has one."""
        own: Callable[..., Any] = getattr(owner, method, lambda: None)

        @wraps(own)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return own(*args, **kwargs)
            finally:  # a load that fails may have written some weights already
                self.notify()

        setattr(owner, method, call)

    def notify(self) -> None:
        self._has_changed = True

    def take_change(self) -> bool:
        """Whether weights were loaded since this was last asked."""
        has_changed, self._has_changed = self._has_changed, False
        return has_changed
