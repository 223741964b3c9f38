"""Finds, on a CPU, the calls that would make the host wait for an accelerator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# The arguments of an operator, as torch hands them to a mode.
Args = tuple[Any, ...]
Kwargs = dict[str, Any] | None

# These read a CPU tensor's memory without going through an operator.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class HostSyncError(RuntimeError):
    def __init__(self, culprit: object) -> None:
        super().__init__(f"{culprit} needs a tensor's values on the host, which a graph cannot replay")


def _needs_values(operator: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if operator.overloadpacket in _INDEXING:  # the result's shape is static, unless a mask picks the elements
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator.overloadpacket is aten.repeat_interleave and kwargs and kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs = None
    ) -> object:
        if func in _HOST_READS:
            raise HostSyncError(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class _NoDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs = kwargs or {}
        # Inference mode delivers composite operators whole, and they would hide a sync among their parts.
        if func.namespace == "aten":
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _needs_values(func, args, kwargs):
            raise HostSyncError(func)
        return func(*args, **kwargs)


@contextmanager
def forbid_host_sync() -> Iterator[None]:
    with _NoHostReads(), _NoDataDependence():  # type: ignore[no-untyped-call]
        yield
