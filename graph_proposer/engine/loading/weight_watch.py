"""Notices that weights were loaded. vLLM tells nobody when a framework calls a model's `load_weights`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from graph_proposer.engine.patches import Patch


class WeightWatch:
    """A model may outlive its engine, so what is left on it keeps nothing alive but this object."""

    def __init__(self, target: nn.Module, draft: nn.Module | None) -> None:
        """Both are watched, since the draft may read the target's layers."""
        models = [target] if draft is None else [target, draft]
        self._models = [weakref.ref(model) for model in models]
        self._has_changed = False
        self._always_absent = self._count_absent()
        for model in models:  # vLLM calls this hook at the end of every update, also of one that used no loader
            self._watch(Patch.AFTER_LOADING, model)
        if draft is not None:  # and this one once it has replaced the target's weights
            self._watch(Patch.REFRESH_DERIVED, draft)
        for module in {module for model in models for module in model.modules()}:
            module.register_load_state_dict_post_hook(lambda *_: self._notify())
            if hasattr(module, Patch.LOAD_WEIGHTS.attribute):
                self._watch(Patch.LOAD_WEIGHTS, module)

    def take_change(self) -> bool:
        """Whether weights were loaded since this last said so.

        A layerwise update takes a layer's tensors away until all of them have come. Until then the answer is no.
        """
        if not self._has_changed or self._count_absent() > self._always_absent:
            return False
        self._has_changed = False
        return True

    def _watch(self, method: Patch, module: nn.Module) -> None:
        """Each call now counts as a change. The module's own method still runs, if it has one."""
        if hasattr(module, method.attribute):
            method.wrap(self._call_and_notify, module)
        else:
            method.set(self._notify, module)

    def _call_and_notify(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return own(*args, **kwargs)
        finally:  # a load that fails may have written some weights already
            self._notify()

    def _notify(self) -> None:
        self._has_changed = True

    def _count_absent(self) -> int:
        models = (model for reference in self._models if (model := reference()) is not None)
        return sum(parameter.is_meta for model in models for parameter in model.parameters())
