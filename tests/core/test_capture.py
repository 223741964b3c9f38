"""The backends' own contract, on functions that have nothing to do with drafting."""

import pytest
import torch
from hypothesis import given, strategies as st

from graph_proposer.capture.backend import create_backend
from graph_proposer.capture.buckets import fit_buckets, select_bucket, thin_buckets
from graph_proposer.capture.buffers import StaticBuffers
from graph_proposer.capture.host_sync import HostSyncError
from graph_proposer.round.devices import resolve_backend
from tests.support.capture_inputs import Inputs


def test_a_replay_reads_memory_and_not_python():
    state = {"weight": torch.tensor([1.0, 2.0]), "bias": torch.zeros(2), "factor": 1}
    buffers = Inputs(torch.ones(2))

    def function(inputs, host_lengths):
        return ((inputs.x * state["weight"]).add_(state["bias"])[None] * state["factor"] * host_lengths[0],)

    replay = create_backend("replay").capture(function, buffers, [1])
    buffers.x.fill_(10)
    state["weight"].add_(1)
    (first,) = replay([1])
    assert first.tolist() == [[20, 30]]

    state.update(weight=torch.zeros(2), factor=5)
    state["bias"].data = torch.ones(2)
    (second,) = replay([7])
    assert second.tolist() == [[20, 30]] and second.data_ptr() == first.data_ptr()


SYNCS = {
    "item": lambda x: x[0].item(),
    "int": lambda x: int(x[0]),
    "bool": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x),
    "slice": lambda x: x[: x[0].long()],
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", SYNCS)
def test_a_host_sync_raises_in_capture(name, inference):
    with torch.inference_mode(inference), pytest.raises(HostSyncError):
        create_backend("replay").capture(lambda inputs, _: (SYNCS[name](inputs.x),), Inputs(torch.ones(3)), [])


def test_buckets_share_one_allocation():
    buffers = StaticBuffers(Inputs(torch.zeros(8, 2)))
    buffers.rows(3).x.fill_(1)
    assert buffers.rows(8).x[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]


@given(st.lists(st.integers(1, 300), min_size=1), st.integers(1, 300), st.integers(1, 6))
def test_a_batch_gets_the_smallest_bucket_that_fits(sizes, max_size, limit):
    buckets = fit_buckets(sizes, max_size)
    thinned = thin_buckets(buckets, limit)
    assert set(thinned) <= set(buckets) and len(thinned) <= limit and thinned[-1] == min(max(sizes), max_size)
    for size in range(1, max_size + 1):
        assert select_bucket(thinned, size) == min((bucket for bucket in thinned if bucket >= size), default=None)


def test_thinning_spaces_buckets_by_ratio():
    assert thin_buckets([1, 2, 4, *range(8, 65, 8)], 4) == [1, 4, 16, 64]


def test_auto_follows_the_device():
    assert [resolve_backend("auto", kind) for kind in ("cpu", "cuda", "npu", "xpu")] == [
        "inductor",
        "cuda",
        "acl",
        "eager",
    ]
    with pytest.raises(ValueError, match="no backend 'inductor' for npu devices"):
        resolve_backend("inductor", "npu")
