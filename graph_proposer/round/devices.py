"""The table of devices. It holds what must be known with no worker: by the front end, by `check` and without vLLM."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor

from graph_proposer.capture.backend import BACKENDS, resolve_backend
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.operators.cpu import CpuOperators
from graph_proposer.round.operators.portable import Operators


class Device(NamedTuple):
    """Classes are given by name, since each may need a package that only its device has."""

    # These two go with the device's default backend. Its other backends get plain torch.
    reader: str | None = "gather:GatherReader"  # in attention/. None if the cache is not laid out as vLLM's own is
    operators: Callable[[bool], Operators] = lambda int8: Operators()
    int8_backends: Sequence[str] = ()
    is_accelerator: bool = True  # it runs Triton, and stock has real graphs and paged kernels on it


# By torch's and vLLM's name for the device type.
DEVICES = {
    "cpu": Device(
        reader="cpu:CpuReader",
        operators=lambda int8: CpuOperators(int8=int8),
        int8_backends=["inductor"],
        is_accelerator=False,
    ),
    "cuda": Device(reader="cuda:TritonReader"),
    "npu": Device(reader=None, int8_backends=["acl", "torchair", "eager"]),
}


def device_of(device_type: str | None) -> Device:
    """One that has no row gets plain torch throughout."""
    return DEVICES.get(device_type or "", Device())


def check_quantization(device: Device, backend: str, quantization: str | None) -> None:
    if quantization is not None and backend not in device.int8_backends:
        raise ValueError(
            f"The {backend} backend has no {quantization} matmul. Drop the quantization option, "
            "or use the inductor backend on a CPU, or an Ascend NPU."
        )


def operators_for(backend: str, quantization: str | None = None) -> Operators:
    device = _whose_default(backend)
    check_quantization(device, backend, quantization)
    return device.operators(quantization == "int8")


def reader_for(backend: str, keys: Tensor, values: Tensor) -> Reader:
    return _reader_class(backend)(keys, values)


def gathers(backend: str) -> bool:
    return _reader_class(backend) is GatherReader


def _reader_class(backend: str) -> Callable[[Tensor, Tensor], Reader]:
    name = _whose_default(backend).reader
    reader: Callable[[Tensor, Tensor], Reader] = resolve_name(f"graph_proposer.round.attention.{name}")
    return reader


def _whose_default(backend: str) -> Device:
    kind = BACKENDS[backend].device_type
    return device_of(kind if kind and backend == resolve_backend("auto", kind) else None)
