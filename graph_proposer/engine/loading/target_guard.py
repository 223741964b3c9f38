"""Keeps an update of the draft from changing the target.

A head's file often holds a copy of the target's `embed_tokens` or `lm_head`, and vLLM then gives the draft the target's
own layer. Loading that file again would put the old copy back into a target that has been trained since.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from graph_proposer.engine.patches import Patch

logger = init_logger("vllm.graph_proposer")


class TargetGuard:
    """While the draft loads weights, each parameter that it shares is hidden behind one that takes no values."""

    def __init__(self, draft: nn.Module, target: nn.Module) -> None:
        # A model may outlive its engine, and the draft must not keep the target's memory allocated.
        self._draft = ref(draft)
        self._target = ref(target)
        self._reported: set[str] = set()
        for module in set(draft.modules()) - set(target.modules()):
            if hasattr(module, Patch.LOAD_WEIGHTS.attribute):
                Patch.LOAD_WEIGHTS.wrap(self._load, module)

    def _load(self, load_weights: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shared = self._shared_parameters()
        try:
            for full_name, module, name, parameter in shared:
                # On the meta device, so that a loader which writes to it directly changes nothing either.
                stand_in = nn.Parameter(parameter.data.new_empty(parameter.shape, device="meta"), requires_grad=False)
                stand_in.weight_loader = partial(self._leave_out, full_name)  # type: ignore[attr-defined]
                Patch.PARAMETERS.get(module)[name] = stand_in
            return load_weights(*args, **kwargs)
        finally:
            for _, module, name, parameter in shared:
                Patch.PARAMETERS.get(module)[name] = parameter

    def _shared_parameters(self) -> list[tuple[str, nn.Module, str, nn.Parameter]]:
        """Found anew for each load, since vLLM swaps a quantized copy for the target's `lm_head` during an update."""
        draft, target = self._draft(), self._target()
        if draft is None or target is None:
            return []
        targets = {id(parameter) for parameter in target.parameters()}
        shared = []
        for prefix, module in draft.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                if id(parameter) in targets:
                    shared.append((f"{prefix}.{name}", module, name, parameter))
                    mark_loaded(draft, f"{prefix}.{name}")  # or a direct reload would refuse an update without it
        return shared

    def _leave_out(self, name: str, *args: object, **kwargs: object) -> None:
        if name not in self._reported:
            self._reported.add(name)
            logger.warning(
                "An update of the draft holds %s, which the draft shares with the target. graph-proposer leaves it "
                "out, so that the target keeps its own values. The draft follows the target's updates of it.",
                name,
            )
