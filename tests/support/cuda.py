"""An NVIDIA GPU where there is one, and otherwise a stand-in for its graphs."""

from contextlib import contextmanager
from weakref import WeakSet, WeakValueDictionary, finalize

import pytest
import torch

from graph_proposer.capture import cuda
from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.capture.replay import Recorder
from graph_proposer.capture.trace import trace

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs an NVIDIA GPU")


class StandIn:
    """torch.cuda's graph API on a CPU, with torch's rule for cuBLAS: a stream's first launch makes a workspace, a graph
    keeps its address, and destroying any graph that was captured on the stream frees it."""

    def __init__(self):
        self.streams, self.pools, self.workspaces, self.alive = [], [], {}, WeakSet()

    def Stream(self, device=None):
        self.streams.append(torch.cpu.Stream())
        return self.streams[-1]

    @contextmanager
    def stream(self, stream):
        self.workspaces.setdefault(stream, object())
        yield

    @contextmanager
    def graph(self, graph, pool, stream):
        self.pools.append(pool)
        self.alive.add(graph)
        workspace = self.workspaces.setdefault(stream, object())
        graph.has_workspace = lambda: self.workspaces.get(stream) is workspace
        finalize(graph, self.workspaces.pop, stream, None)
        with graph, forbid_host_sync():
            yield


class RecordedGraph(Recorder):
    def replay(self):
        assert self.has_workspace(), "an illegal memory access"
        for launch in self.launches:
            launch.rerun()


def unfused(*args):  # a recorder cannot see Inductor's kernels
    module, inputs = trace(*args)
    return lambda: tuple(module(*inputs))


@pytest.fixture
def stand_in(monkeypatch):
    if DEVICE == "cuda":
        pytest.skip("the real graph is tested")
    stand_in = StandIn()
    for name in ("Stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, getattr(stand_in, name))
    for name in ("current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch.cpu, name))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(cuda, "fuse", unfused)
    monkeypatch.setattr(cuda, "_SIBLINGS", WeakValueDictionary())
    yield stand_in
    cuda.capture_stream.cache_clear()
