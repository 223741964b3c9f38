"""vLLM's CPU backend packs the matrix of each linear layer, and discards it. The round needs the draft's matrices.

An embedding and an output layer always keep theirs, so nothing changes for the layers that the target lends.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from weakref import WeakSet

from torch import nn
from vllm.model_executor.layers.linear import LinearBase

from graph_proposer.engine.patches import Patch

_KEPT: WeakSet[nn.Module] = WeakSet()


def keeping_matrices() -> AbstractContextManager[None]:
    """A layer that is packed within this context keeps its matrix, also when an update has it packed again."""
    _keep_through_updates()
    return Patch.PACK_ON_CPU.wrapping(_note_and_pack)


def drop_matrices(draft: nn.Module) -> None:
    """Leaves the draft's layers as stock would have them, with the packed copy alone."""
    for layer in draft.modules():
        if layer in _KEPT and isinstance(layer, LinearBase):
            _KEPT.remove(layer)
            layer.quant_method.process_weights_after_loading(layer)


@cache
def _keep_through_updates() -> None:
    Patch.PACK_ON_CPU.wrap(_pack)


def _note_and_pack(pack: Callable[..., None], layer: nn.Module, remove_weight: bool) -> None:
    _KEPT.add(layer)
    pack(layer, remove_weight)


def _pack(pack: Callable[..., None], layer: nn.Module, remove_weight: bool) -> None:
    pack(layer, remove_weight and layer not in _KEPT)
