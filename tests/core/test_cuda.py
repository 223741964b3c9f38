"""The cuda backend and its reader. Without a GPU, Triton's interpreter runs the kernel and a stand-in the graph."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

from graph_proposer.attention.cuda import TritonReader
from graph_proposer.capture import cuda
from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.capture.replay import Recorder
from graph_proposer.capture.trace import trace
from tests.support import matrix
from tests.support.heads import random_head
from tests.support.readers import READER_CASES, assert_reads_as_gathering_does
from tests.support.rig import Rig
from tests.support.simulation import Simulation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs an NVIDIA GPU")


@pytest.mark.parametrize(
    ("dtype", "atol"),
    # The interpreter cannot multiply bfloat16.
    [(torch.float32, 1e-5), (torch.float16, 2e-3), pytest.param(torch.bfloat16, 2e-2, marks=needs_gpu)],
)
@pytest.mark.parametrize("case", READER_CASES, ids=str)
def test_the_triton_reader(case, dtype, atol):
    assert_reads_as_gathering_does(TritonReader, dtype, device=DEVICE, atol=atol, **case)


@cache
def gpu_rig(k, dtype):
    return Rig(random_head(), k, cuda.CudaBackend(), [1, 4], reader=TritonReader, device="cuda", dtype=dtype)


@needs_gpu
@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize(("k", "dtype"), [*((k, torch.float32) for k in range(1, 6)), (3, torch.bfloat16)])
def test_parity_on_a_gpu(k, dtype, scenario):
    scenario(Simulation(gpu_rig(k, dtype), host_slack=k))


class RecordedGraph(Recorder):
    def pool(self):
        return id(self)

    def replay(self):
        for launch in self.launches:
            launch.rerun()


@pytest.mark.skipif(DEVICE == "cuda", reason="the real graph is tested")
@pytest.mark.parametrize("scenario", [matrix.every_accepted_count, matrix.the_length_limit])
def test_the_traced_round_on_a_stand_in_graph(monkeypatch, scenario):
    @contextmanager
    def record(graph, pool, stream):
        with graph, forbid_host_sync():
            yield

    def unfused(*args):  # a recorder cannot see Inductor's kernels
        module, inputs = trace(*args)
        return lambda: tuple(module(*inputs))

    streams = {name: getattr(torch.cpu, name) for name in ("Stream", "stream", "current_stream")}
    for name, stand_in in (streams | {"CUDAGraph": RecordedGraph, "graph": record}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda, "fuse", unfused)
    scenario(Simulation(Rig(random_head(), 2, cuda.CudaBackend(), [1, 3], reader=TritonReader), host_slack=2))


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the real graph is tested")
def test_inductor_fuses_the_round_around_the_triton_reader():
    class FusedOnly:
        def capture(self, *args):
            run = cuda.fuse(*args)
            return lambda host_lengths: run()

    matrix.every_accepted_count(Simulation(Rig(random_head(), 1, FusedOnly(), [2], reader=TritonReader)))
