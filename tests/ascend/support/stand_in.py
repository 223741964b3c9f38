"""A strict stand-in for the parts of torch.npu that need a device: graphs, streams, events and task updates.

A graph reruns its operators on the same addresses, with every host value frozen. It stops at each task until that task
has been updated and its event recorded. What would hang or race on a device raises ProtocolError here.
`torch.npu.graph`, the context manager, stays the real one.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from threading import current_thread
from types import SimpleNamespace
from weakref import WeakSet

import torch
import torch_npu
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.capture.replay import Recorder
from tests.ascend.support import launches


class ProtocolError(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise ProtocolError(rule)


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        self.stream_id = id(self)
        self.replays_awaited = -1  # how many replays had been issued when it last waited for the main stream

    def wait_stream(self, stream):
        require(state.stalled is None, "a wait between a replay and its updates hangs the device")
        if stream is state.stream:
            self.replays_awaited = state.replays

    def synchronize(self):
        synchronize()


class State:
    def __init__(self):
        self.stream = Stream()
        self.capturing = self.stalled = self.group_start = self.updating = None
        self.replays = 0
        self.graphs_left = float("inf")  # before the streams run out
        self.free_bytes = 32 << 30
        self.refuses_host_reads = True


class Pool:
    """torch_npu frees a pool once it has no graph and no tensor. With tensors alone, it can never be used again."""

    def __init__(self):
        self.graphs, self.memory = WeakSet(), []
        self.bytes = 0  # of all that captures have allocated in it

    def join(self, graph):
        self.memory = [storage for storage in self.memory if not storage.expired()]
        require(self.graphs or not self.memory, "a pool whose graphs have all gone is used again while it holds memory")
        self.graphs.add(graph)


state = State()
_pools = defaultdict(Pool)
_pool_ids = count(1)


@dataclass(eq=False)
class Task:
    rerun: object  # its last arguments stay until an update replaces them
    captured: object
    event: object
    updated: bool = False


class ExternalEvent:
    def wait(self, stream=None):
        require(state.capturing and stream is state.stream, "an external event is awaited on the capturing stream")
        state.capturing.awaited = self

    def reset(self, stream=None):
        require(state.capturing and state.capturing.awaited is self, "an event is reset after its wait")
        state.capturing.reset_event = self

    def record(self, stream=None):
        require(state.stalled is not None, "extra update: no replay waits for this event")
        require(state.updating is None, "an event is recorded after its update has ended")
        task = state.stalled.task
        require(task.event is self, "misordered update: the replay waits for another event")
        require(task.updated is stream, "missed update: an event is recorded on the stream that updated its task")
        task.updated = False
        state.stalled.resume()


class Stalled(TorchFunctionMode):
    """A replay in progress. Until it ends, the host may issue nothing but the updates that it waits for."""

    def __init__(self, steps):
        super().__init__()
        self.stream, self._steps, self.task = state.stream, iter(steps), None
        self.thread = current_thread()

    def resume(self):
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
            if self.task:
                self.task.rerun()
            for step in self._steps:
                if isinstance(step, Task):
                    self.task = step
                    return
                step.rerun()
        self.abandon()

    def abandon(self):
        state.stalled = None
        self.__exit__(None, None, None)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # An attribute, such as a shape, or a slice: neither launches anything.
        if func.__name__ == "__get__" or (func.__name__ == "__getitem__" and isinstance(args[1], slice)):
            return func(*args, **(kwargs or {}))
        require(state.updating is not None, f"missed update: the device hangs before {func.__name__}")
        state.updating.append(partial(func, *args, **kwargs))
        return kwargs["out"]


class StreamRecorder(Recorder):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":  # gloo runs beside the host, and returns last what there is to wait for
            launch = partial(func, *args, **kwargs or {})
            self.launches.append(
                SimpleNamespace(name="collective", count=1, rerun=lambda: tree_leaves(launch())[-1].wait())
            )
            return launch()
        if run := launches.parts_of(func):  # a stream sees only what is launched
            with self:
                return run(*args, **kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket.__name__.endswith("_get_max_workspace"):  # it only allocates
            self.launches.pop()
        if not any(each.alias_info for each in func._schema.returns):
            pool, storages = _pools[state.capturing.pool()], launches.storages(result)
            pool.memory += map(StorageWeakRef, storages)
            pool.bytes += sum(storage.nbytes() for storage in storages)
        return result


class NPUGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        require(state.capturing is None, "one capture at a time")
        _pools[pool := pool or graph_pool_handle()].join(self)
        state.capturing, self._pool, self.awaited, self.reset_event = self, pool, None, None
        self._modes = ExitStack()
        self.steps = self._modes.enter_context(StreamRecorder()).launches
        if state.refuses_host_reads:
            self._modes.enter_context(forbid_host_sync())

    def capture_end(self):
        self._modes.close()
        state.capturing = None
        require(state.group_start is None, "a task group is still open")
        state.graphs_left -= 1
        if state.graphs_left < 0:
            raise RuntimeError("NPU function error: error code is 207008. The stream resources are insufficient.")

    def replay(self):
        require(state.stalled is None, "missed update: the last replay still waits")
        state.replays += 1
        launches.note_replay(self.steps)
        state.stalled = Stalled(self.steps).__enter__()
        state.stalled.resume()

    def pool(self):
        return self._pool


def pool_bytes(graph):
    return _pools[graph.pool()].bytes


def launch_unseen(name, run, count=1):
    """For what launches without torch's dispatcher, as Triton does. A graph records it as one step."""

    def rerun():
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            run()

    require(state.stalled is None, f"missed update: the device hangs before {name}")
    if state.capturing:
        state.capturing.steps.append(SimpleNamespace(name=name, count=count, rerun=rerun))
    else:
        launches.note_eager(name, count)
    rerun()


def graph_task_group_begin(stream):
    graph = state.capturing
    require(graph and stream is state.stream and state.group_start is None, "a group begins on the capturing stream")
    require(graph.awaited and graph.awaited is graph.reset_event, "a task follows the wait and reset of its event")
    state.group_start = len(graph.steps)


def graph_task_group_end(stream):
    graph, start, state.group_start = state.capturing, state.group_start, None
    require(len(graph.steps) == start + 1, "a group holds exactly one operator")
    graph.steps[start] = Task(graph.steps[start].rerun, graph.steps[start], graph.awaited)
    graph.awaited = None
    return graph.steps[start]


def graph_task_update_begin(stream, handle):
    require(state.stalled is not None, "extra update: no replay waits for one")
    require(not handle.updated, "extra update: the task has had one")
    require(handle is state.stalled.task, "misordered update: the replay waits for another task")
    require(stream is state.stream and stream is not state.stalled.stream, "updates run on a stream of their own")
    require(stream.replays_awaited == state.replays - 1, "the update stream waits for the previous replay")
    state.updating = []


def graph_task_update_end(stream):
    calls, state.updating = state.updating, None
    require(len(calls) == 1, "an update holds exactly one operator")
    state.stalled.task.rerun, state.stalled.task.updated = calls[0], stream


@contextmanager
def stream(stream):
    previous, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = previous


def current_stream(device=None):
    return state.stream


def synchronize(device=None):
    # vLLM's output thread may wait at any time, since that does not keep the replaying thread from its updates.
    stalled = state.stalled
    is_own_replay = stalled is not None and stalled.thread is current_thread()
    require(not is_own_replay, "a sync between a replay and its updates hangs the device")
    require(state.capturing is None, "a sync inside a capture")


def is_current_stream_capturing():
    return state.capturing is not None


def graph_pool_handle():
    return 0, next(_pool_ids)


def mem_get_info(device=None):
    return state.free_bytes, 64 << 30


def empty_cache():
    """CPU tensors have no cache."""


def host_empty_cache():
    """Nor does pinned memory."""


STAND_INS = [
    *(NPUGraph, Stream, ExternalEvent),
    *(graph_task_group_begin, graph_task_group_end, graph_task_update_begin, graph_task_update_end),
    *(stream, current_stream, synchronize, is_current_stream_capturing),
    *(graph_pool_handle, mem_get_info, empty_cache, host_empty_cache),
]
REAL = {stand_in: getattr(torch_npu.npu, stand_in.__name__) for stand_in in STAND_INS}


def install():
    for stand_in in STAND_INS:
        setattr(torch_npu.npu, stand_in.__name__, stand_in)


def recover():
    """Forget a test's failed replay and its shortages."""
    if state.stalled is not None:
        state.stalled.abandon()
    state.updating, state.graphs_left, state.free_bytes = None, State().graphs_left, State().free_bytes
