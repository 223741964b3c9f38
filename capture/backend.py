"""What a backend promises, and which backends there are."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

Outputs = tuple[Tensor, ...]
BuffersT = TypeVar("BuffersT", bound=tuple[Tensor, ...])

# One length a row, known to the host. Some devices' attention takes these as Python values.
HostLengths = list[int]
# A pure function of fixed-address buffers. Whatever else it reads, such as weights, must stay where it is too.
Function = Callable[[BuffersT, HostLengths], Outputs]
# Reruns a captured function on what its buffers hold now. The next replay may overwrite the outputs.
Replay = Callable[[HostLengths], Outputs]


class OutOfResources(RuntimeError):
    """The device has no room for another graph. Those captured so far still replay. Every rank raises it alike."""


class Backend(Protocol):
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay: ...


class Entry(NamedTuple):
    class_name: str  # imported on demand: a backend may need a package that only its device has
    device_type: str | None  # None for any
    max_default_buckets: int | None = None  # for a backend that compiles, since each graph adds many seconds


# The first that is made for a device is its default.
BACKENDS = {
    "eager": Entry("graph_proposer.capture.eager:EagerBackend", None),
    "inductor": Entry("graph_proposer.capture.inductor:InductorBackend", "cpu", max_default_buckets=4),
    "replay": Entry("graph_proposer.capture.replay:ReplayBackend", "cpu"),
    "cuda": Entry("graph_proposer.capture.cuda:CudaBackend", "cuda", max_default_buckets=8),
    "acl": Entry("graph_proposer.capture.acl:AclBackend", "npu"),
    "torchair": Entry("graph_proposer.capture.torchair_backend:TorchairBackend", "npu", max_default_buckets=4),
}


def resolve_backend(name: str, device_type: str) -> str:
    """The backend that `name`, which may be "auto", means on this kind of device."""
    if name == "auto":
        return next((known for known, entry in BACKENDS.items() if entry.device_type == device_type), "eager")
    usable = [known for known, entry in BACKENDS.items() if entry.device_type in (None, device_type)]
    if name not in usable:
        raise ValueError(f"There is no backend {name!r} for {device_type} devices. Use auto, {', '.join(usable)}.")
    return name


def create_backend(name: str) -> Backend:
    backend: Backend = resolve_name(BACKENDS[name].class_name)()
    return backend
