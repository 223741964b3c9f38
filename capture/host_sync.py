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

# These read a CPU tensor's memory without going through an operator.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class HostSyncError(RuntimeError):
    def __init__(self, culprit: object) -> None:
        super().__init__(f"{culprit} needs a tensor's values on the host, which a graph cannot replay")


def _needs_values(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if operator.overloadpacket in _INDEXING:  # static, unless a mask picks the elements
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator.overloadpacket is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            raise HostSyncError(f"Tensor.{func.__name__}")
        return func(*args, **(kwargs or {}))


class _NoDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
