"""What a backend promises, and which backends there are."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

Outputs = tuple[Tensor, ...]
BuffersT = TypeVar("BuffersT", bound=tuple[Tensor, ...])

# The length of each row, known to the host. Some devices' attention takes these as Python values.
HostLengths = list[int]
# A pure function of fixed-address buffers. Whatever else it reads, such as weights, must stay where it is too.
Function = Callable[[BuffersT, HostLengths], Outputs]
# Reruns a captured function on what its buffers hold now. The next replay may overwrite the outputs.
Replay = Callable[[HostLengths], Outputs]


@dataclass(frozen=True)
class Unpadded:
    """A replay that also takes fewer rows than it was captured for: as many as it is given lengths."""

    replay: Replay

    def __call__(self, host_lengths: HostLengths) -> Outputs:
        return self.replay(host_lengths)


class OutOfResources(RuntimeError):
    """The device has no room for another graph. Those captured so far still replay. All ranks raise it together."""


class Backend(Protocol):
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay: ...


class Entry(NamedTuple):
    class_name: str  # imported on demand, since a backend may need a package that only its device has
    max_default_buckets: int | None = None  # for a backend whose graphs each take seconds to compile or to trace


# round/devices.py says which of these each device has.
BACKENDS = {
    "eager": Entry("graph_proposer.capture.eager:EagerBackend"),
    "inductor": Entry("graph_proposer.capture.inductor:InductorBackend", max_default_buckets=4),
    "replay": Entry("graph_proposer.capture.replay:ReplayBackend"),
    "cuda": Entry("graph_proposer.capture.cuda:CudaBackend", max_default_buckets=8),
    "acl": Entry("graph_proposer.capture.acl:AclBackend"),
    "torchair": Entry("graph_proposer.capture.torchair_backend:TorchairBackend", max_default_buckets=4),
}


def create_backend(name: str) -> Backend:
    backend: Backend = resolve_name(BACKENDS[name].class_name)()
    return backend
