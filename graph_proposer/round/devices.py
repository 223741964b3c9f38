"""The table of devices. It holds what is needed outside a worker too: by vLLM's front end and by the commands.

What a device needs of vLLM's own objects is in its platform, in engine/platforms/.
"""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor

from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.operators.portable import Operators

_GATHER_READER = "graph_proposer.round.attention.gather:GatherReader"


class Device(NamedTuple):
    """Classes are given by name, since each may need a package that only its device has."""

    backends: Sequence[str] = ()  # names from capture/backend.py, with the default first. Every device also has "eager"
    int8_backends: Sequence[str] = ()
    is_accelerator: bool = True  # whether it runs Triton, and stock has real graphs and paged kernels on it

    # These two go with the default backend. The device's other backends get plain torch.
    reader: str | None = _GATHER_READER  # None if the cache has a layout of its own, so the platform builds readers
    operators: str | None = None  # a class that takes `int8`. None for plain torch, or if the platform builds them


# By torch's and vLLM's name for the device type.
DEVICES = {
    "cpu": Device(
        backends=["inductor", "replay"],
        int8_backends=["inductor"],
        is_accelerator=False,
        reader="graph_proposer.round.attention.cpu:CpuReader",
        operators="graph_proposer.round.operators.cpu:CpuOperators",
    ),
    "cuda": Device(backends=["cuda"], reader="graph_proposer.round.attention.cuda:TritonReader"),
    "npu": Device(backends=["acl", "torchair"], int8_backends=["acl", "torchair", "eager"], reader=None),
}


def device_of(device_type: str) -> Device:
    """Returns the device's row. A device without a row gets plain torch throughout."""
    return DEVICES.get(device_type, Device())


def resolve_backend(name: str, device_type: str) -> str:
    """Returns the backend that `name`, which may be "auto", means on this type of device."""
    own = device_of(device_type).backends
    if name == "auto":
        return own[0] if own else "eager"
    if name not in (usable := ["eager", *own]):
        raise ValueError(f"There is no backend {name!r} for {device_type} devices. Use auto, {', '.join(usable)}.")
    return name


def check_quantization(device: Device, backend: str, quantization: str | None) -> None:
    if quantization is not None and backend not in device.int8_backends:
        raise ValueError(
            f"The {backend} backend has no {quantization} matmul. Drop the quantization option, "
            "or use the inductor backend on a CPU, or an Ascend NPU."
        )


def operators_for(backend: str, quantization: str | None = None) -> Operators:
    device = _device_with_default(backend)
    check_quantization(device, backend, quantization)
    return resolve_name(device.operators)(int8=quantization == "int8") if device.operators else Operators()


def reader_for(backend: str, keys: Tensor, values: Tensor) -> Reader:
    name = _device_with_default(backend).reader
    if name is None:
        raise ValueError(f"Only a vLLM worker can build a reader for the {backend} backend.")
    reader: Reader = resolve_name(name)(keys, values)
    return reader


def gathers(backend: str) -> bool:
    """Whether the backend's reader copies each context, which takes memory."""
    return _device_with_default(backend).reader == _GATHER_READER


def _device_with_default(backend: str) -> Device:
    """Returns the row whose default backend this is, or else the row of plain torch."""
    return next((device for device in DEVICES.values() if backend in device.backends[:1]), Device())
