"""No capture at all: the reference that every other backend is compared with."""

from functools import partial

from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Replay


class EagerBackend(Backend):
    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        return partial(function, buffers)
