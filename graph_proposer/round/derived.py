"""Copies of weights, such as packed or quantized ones, and how they learn that their source has changed."""

import weakref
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

    A model may outlive its engine, so what is left on it keeps nothing alive but this object.
    """

    def __init__(self, *models: nn.Module) -> None:
        self._models, self._has_changed = [weakref.ref(model) for model in models], False
        self._always_absent = self._count_absent()
        for model in models:  # vLLM calls this at the end of every update, also of one that used no loader
            self.wrap(model, "process_weights_after_loading")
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
        """Whether weights were loaded since this last said so.

        A layerwise update takes a layer's tensors away until all of them have come. Until then the answer is no.
        """
        if not self._has_changed or self._count_absent() > self._always_absent:
            return False
        self._has_changed = False
        return True

    def _count_absent(self) -> int:
        models = (model for reference in self._models if (model := reference()) is not None)
        return sum(parameter.is_meta for model in models for parameter in model.parameters())
