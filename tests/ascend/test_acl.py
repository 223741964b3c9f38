"""The acl backend's protocol and its budget, and that the stand-in would notice a breach."""

import inspect

import pytest
import torch
import torch_npu

from graph_proposer.capture import acl
from graph_proposer.capture.acl import AclBackend, AclGraph
from graph_proposer.capture.host_sync import HostSyncError
from graph_proposer.round.attention.ascend import TndReader
from graph_proposer.round.devices import resolve_backend
from graph_proposer.round.dummy_run import dummy_run
from tests.ascend.support import kernels, stand_in
from tests.ascend.support.rigs import ascend_rig, needs_stand_in, small_head
from tests.ascend.support.stand_in import ProtocolError
from tests.support import matrix
from tests.support.simulation import Simulation


def draft(backend=None, buckets=(2,), **settings):
    rig = ascend_rig(small_head(), 3, backend or AclBackend(), buckets, **settings)
    matrix.every_accepted_count(Simulation(rig))
    return rig.dispatcher


def test_auto_means_acl():
    assert resolve_backend("auto", "npu") == "acl"


def parameters(function):
    return [(name, p.kind, p.default) for name, p in inspect.signature(function).parameters.items()]


@pytest.mark.parametrize("fake", stand_in.STAND_INS, ids=lambda fake: fake.__name__)
def test_the_stand_in_has_the_real_signatures(fake):
    real = stand_in.REAL[fake]
    assert real.__module__.startswith("torch_npu.")
    assert parameters(fake) == parameters(real)
    for name in vars(fake) if inspect.isclass(fake) else ():
        if not name.startswith("_"):
            assert parameters(getattr(fake, name)) == parameters(getattr(real, name)), name


@needs_stand_in
@pytest.mark.parametrize(
    ("tamper", "breach"),
    [
        (lambda tasks: [], "missed update"),
        (lambda tasks: tasks[:-1], "missed update"),
        (lambda tasks: [*tasks, tasks[-1]], "extra update"),
        (lambda tasks: tasks[::-1], "misordered update"),
    ],
    ids=["no update", "one missed", "one extra", "reversed"],
)
def test_a_wrong_sequence_of_updates_fails(tamper, breach, monkeypatch):
    replay = AclGraph.replay
    monkeypatch.setattr(
        AclGraph, "replay", lambda self, lengths: replay(self._replace(tasks=tamper(self.tasks)), lengths)
    )
    with pytest.raises(ProtocolError, match=breach):
        draft()


@needs_stand_in
def test_updates_must_wait_for_the_previous_replay():
    stream = torch_npu.npu.Stream()
    stream.wait_stream = lambda other: None
    with pytest.raises(ProtocolError, match="waits for the previous replay"):
        draft(AclBackend(stream))


def test_attention_that_is_no_task_keeps_the_lengths_of_capture(monkeypatch):
    monkeypatch.setattr(acl.SubstituteAttention, "__torch_function__", lambda _, f, t, a=(), k=None: f(*a, **k or {}))
    with pytest.raises(AssertionError, match="drafted"):
        draft()


def test_lengths_that_a_replay_could_not_repeat_are_refused_at_capture():
    class Longer(TndReader):
        def open(self, context):
            return super().open(context._replace(host_lengths=[length + 2 for length in context.host_lengths]))

    with pytest.raises(ValueError, match=r"given the lengths \[2, 2\]"):
        draft(reader=Longer)


def test_the_wrong_number_of_lengths_is_refused_before_the_replay():
    replay = AclBackend().capture(lambda buffers, _: (buffers[0] + 1,), (ascend_rig(small_head(), 1).keys[0, 0],), [0])
    with pytest.raises(ValueError, match="1 rows was given 2 lengths"):
        replay([1, 1])


@needs_stand_in
def test_an_error_that_is_no_shortage_is_raised():
    with pytest.raises(HostSyncError):
        AclBackend().capture(lambda buffers, _: (buffers[0] * buffers[0].item(),), (torch.ones(1),), [0])


@needs_stand_in
def test_buckets_share_one_pool_and_one_workspace():
    graphs = [replay.__self__ for replay in draft(buckets=[1, 2, 4])._graphs.values()]
    assert len({graph.graph.pool() for graph in graphs}) == 1 and graphs[0].graph.pool() is not None
    workspaces = [task.launch.keywords["workspace"].data_ptr() for graph in graphs for task in graph.tasks]
    assert len(workspaces) == 9 and len(set(workspaces)) == 1


@needs_stand_in
def test_the_workspace_has_the_bytes_needed_and_the_graphs_pool_holds_no_other():
    (graph,) = (replay.__self__ for replay in draft()._graphs.values())
    launch = graph.tasks[0].launch
    needed = kernels.workspace_bytes(*launch.args[0].shape[-2:])
    held, in_pool = launch.keywords["workspace"].untyped_storage().nbytes(), stand_in.pool_bytes(graph.graph)
    assert held == needed and in_pool < needed / 10


@needs_stand_in
def test_a_dropped_first_bucket_does_not_take_the_later_ones_with_it():
    backend = AclBackend()
    rig = ascend_rig(small_head(), 3, backend, [4])
    rig.dispatcher.drop(4)
    dummy_run(rig.dispatcher, backend, [1, 2], show_progress=False)
    matrix.every_accepted_count(Simulation(rig))
    assert list(rig.dispatcher.counts.of("replays")) == ["2"]


@needs_stand_in
def test_out_of_streams_keeps_the_buckets_so_far(caplog):
    stand_in.state.graphs_left, stream = 2, torch_npu.npu.current_stream()
    dispatcher = draft(buckets=[1, 2, 4, 8])
    assert "dropped buckets [1, 2] and keeps [4, 8]: the device is out of streams" in caplog.text
    assert list(dispatcher.counts.of("replays")) == ["4"]
    assert torch_npu.npu.current_stream() is stream


@needs_stand_in
def test_with_no_memory_to_spare_the_round_runs_eagerly(caplog):
    stand_in.state.free_bytes = acl.RESERVE_BYTES - 1
    dispatcher = draft(buckets=[1, 2])
    assert "dropped buckets [1, 2] and keeps []: less than 256 MiB" in caplog.text
    assert dispatcher.counts.of("fallbacks")["no_graphs"] and not dispatcher.counts.of("replays")


@needs_stand_in
def test_running_out_of_memory_inside_a_capture_drops_that_bucket(monkeypatch, caplog):
    allocate = torch_npu._npu_fused_infer_attention_score_get_max_workspace

    def allocate_once(query, *args, **kwargs):
        if len(query) < 4:
            raise torch.OutOfMemoryError("NPU out of memory. Tried to allocate 20.00 MiB")
        return allocate(query, *args, **kwargs)

    monkeypatch.setattr(torch_npu, "_npu_fused_infer_attention_score_get_max_workspace", allocate_once)
    assert draft(buckets=[2, 4]).buckets == [4]
    assert "out of memory" in caplog.text


def test_a_bucket_that_another_rank_dropped_is_dropped_here(caplog):
    other_rank = iter([False, False, False, True])  # its memory and its capture, for each bucket
    dispatcher = draft(AclBackend(on_any_rank=lambda mine: next(other_rank) or mine), buckets=[1, 2, 4])
    assert dispatcher.buckets == [4]
    assert "another rank" in caplog.text
