"""Feeds a draft's tensors to its module's own `load_weights`, and sees what becomes of each."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.meta import CopyCounter
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from graph_proposer.checkpoint.inventory import FUSED, Inventory

_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@dataclass
class Misfits:
    """The tensors of a checkpoint that do not fit vLLM's module."""

    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)  # each with the parameter that it is for, and its shape
    rejected: list[str] = field(default_factory=list)  # the loader raises for these
    dropped: list[str] = field(default_factory=list)  # the loader skips these without a word

    def __bool__(self) -> bool:
        return bool(self.missing or self.misshapen or self.rejected or self.dropped)


def find_misfits(model: nn.Module, inventory: Inventory) -> Misfits:
    """`model` is on the meta device, and is of no use afterwards."""
    misfits = Misfits()
    parameters = dict(model.named_parameters())
    sources: dict[str, list[str]] = defaultdict(list)  # for each parameter, the tensors that went into it
    attempts: list[tuple[str, bool]] = []  # for one tensor, each parameter that was given it, and whether it fitted
    for name, parameter in parameters.items():
        own = getattr(parameter, "weight_loader", default_weight_loader)
        parameter.weight_loader = partial(_attempt, attempts, name, own)  # type: ignore[attr-defined]

    for name, shape in inventory.shapes.items():
        attempts.clear()
        has_raised = _load_alone(model, name, shape)
        for parameter_name, fits in attempts:
            sources[parameter_name].append(name)
            if not fits and name not in inventory.packed:
                misfits.misshapen[name] = f"{parameter_name!r} of {list(parameters[parameter_name].shape)}"
        if not attempts and name not in inventory.zero_biases:
            is_rejected = has_raised and not name.endswith(".bias")  # every loader skips a bias that it does not know
            (misfits.rejected if is_rejected else misfits.dropped).append(name)

    for name, parameter in parameters.items():
        if parameter.numel() and not (inventory.optional and re.search(inventory.optional, name)):
            misfits.missing += _missing_parts(name, parameter, sources[name])
    return misfits


def _load_alone(model: Any, name: str, shape: tuple[int, ...]) -> bool:
    """Returns whether the loader raised. It stops at its first fault, so each tensor gets a call of its own."""
    try:
        model.load_weights([(name, torch.empty(shape, device="meta"))])
    except Exception:  # each loader has its own way to say so. Some also raise at their end, for what has not come
        return True
    return False


def _attempt(
    attempts: list[tuple[str, bool]],
    name: str,
    weight_loader: Callable[..., object],
    param: Tensor,
    loaded_weight: Tensor,
    *args: object,
    **kwargs: object,
) -> bool:
    """Stands in for a parameter's `weight_loader`. Returns True, which tells a loader of experts to look no further."""
    try:
        with CopyCounter() as counter:
            weight_loader(param, loaded_weight, *args, **kwargs)
        fits = counter.copied_numel >= loaded_weight.numel()  # a loader cuts a larger tensor down, as for its own rank
    except Exception:
        fits = False
    attempts.append((name, fits))
    return True


def _missing_parts(name: str, parameter: Tensor, sources: list[str]) -> list[str]:
    """One parameter may take several projections, and those of every expert. The ones that came name the others."""
    if not sources:
        return [name]
    module, _, kind = sources[0].rpartition(".")
    parent, _, projection = module.rpartition(".")
    siblings = next((parts for parts in FUSED.values() if projection in parts), None)
    expected = [sources[0]]
    if siblings and f".{projection}." not in name:
        expected = [f"{parent}.{sibling}.{kind}" for sibling in siblings]
    if all(map(_EXPERT.search, sources)) and not _EXPERT.search(name):
        expected = [_EXPERT.sub(str(expert), part) for expert in range(len(parameter)) for part in expected]
    came = set(sources)
    return [part for part in expected if part not in came]
