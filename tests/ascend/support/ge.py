"""Catches the graphs that torchair hands to GE, which needs a device to go further."""

from contextlib import nullcontext

import pytest
from torchair.core._backend import TorchNpuGraph

from tests.ascend.support.no_device import HAS_NPU


class ReachedDevice(BaseException):
    """Not an Exception, so that nothing between here and the test takes it for a failed compile."""


def until_the_device():
    return nullcontext() if HAS_NPU else pytest.raises(ReachedDevice)


@pytest.fixture
def ge_graphs(monkeypatch):
    """Each graph that torchair hands to GE."""
    graphs, load = [], TorchNpuGraph.load

    def record(self, graph, *args, **kwargs):
        graphs.append(graph)
        if not HAS_NPU:
            raise ReachedDevice
        load(self, graph, *args, **kwargs)

    monkeypatch.setattr(TorchNpuGraph, "load", record)
    return graphs


def shape_of(op):
    return list(op.output_desc[0].shape.dim)
