"""States, buckets and reasons; and that a steady round does nothing but fill, replay and write."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from graph_proposer.capture.backend import create_backend
from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.capture.replay import Recorder, ReplayBackend
from graph_proposer.round.attention.state import Progress, classify
from graph_proposer.round.dummy_run import dummy_run
from tests.support.heads import random_head
from tests.support.rig import Rig
from tests.support.simulation import Simulation

DECODE = (4, 20, 10)  # query length, context length, prompt length


@pytest.mark.parametrize(
    ("rows", "all_decode", "wants_drafts", "expected"),
    [
        ([DECODE], True, True, ("SpecDecoding", 1, None)),
        ([DECODE] * 2, True, True, ("SpecDecoding", 4, None)),
        ([(1, 20, 10)] * 4, True, True, ("DecodeOnly", 4, None)),
        ([DECODE] * 5, True, True, ("SpecDecoding", None, "oversize_batch")),
        ([DECODE], True, False, ("SpecDecoding", None, "no_drafts")),
        ([(4, 0, 4)], False, True, ("PrefillNoCache", 1, "prefill")),
        ([(1, 0, 1)], False, True, ("PrefillNoCache", 1, "prefill")),
        ([(4, 16, 20), (9, 0, 9)], False, True, ("PrefillCacheHit", 4, "prefill")),
        ([(4, 0, 20)], False, False, ("ChunkedPrefill", None, "chunked_prefill")),
        ([(4, 0, 20), (9, 0, 9)], False, True, ("ChunkedPrefill", 4, "chunked_prefill")),
        ([DECODE, (4, 0, 4)], False, True, ("ChunkedPrefill", 4, "mixed_batch")),
    ],
)
def test_the_plan(rows, all_decode, wants_drafts, expected):
    dispatcher = Rig(random_head(), 3, create_backend("eager"), [1, 4]).dispatcher
    progress = Progress(*np.array(rows, np.int32).T, all_decode)
    plan = dispatcher.plan(progress, None if wants_drafts else 0)
    assert (classify(progress).name, plan.bucket, plan.fallback and plan.fallback.label) == expected


class Spy(ReplayBackend):
    """Counts captures and replays, and keeps the replays' operators from whoever is watching."""

    captures = replays = 0

    def capture(self, *args):
        self.captures += 1
        replay = super().capture(*args)

        def counted(host_lengths):
            self.replays += 1
            with torch.utils._python_dispatch._disable_current_modes():
                return replay(host_lengths)

        return counted


@pytest.mark.parametrize("window", [None, 8])
def test_a_steady_round_is_one_replay_and_no_host_sync(window):
    spy = Spy()
    sim = Simulation(Rig(random_head(), 3, spy, [2, 8], window=window))
    requests = sim.started(*range(20, 27))
    launches = []
    for size in (3, 7):
        batch, spy.replays = sim.advance([request.verify(3, 1) for request in requests[:size]]), 0
        with Recorder() as recorder, forbid_host_sync():
            sim.rig.propose(batch)
        launches.append([launch.operator.overloadpacket.__name__ for launch in recorder.launches])
        assert spy.replays == 1
    assert launches[0] == launches[1], "the work around the replay depends on the number of requests"
    assert not {"mm", "addmm", "bmm", "embedding"} & set(launches[0])
    assert spy.captures == 2


def test_capture_leaves_the_cache_alone_and_shows_progress(capsys):
    sim = Simulation(Rig(random_head(), 3))
    (request,) = sim.started(20)
    before = sim.rig.cache()
    dummy_run(sim.rig.dispatcher, create_backend("replay"), [4, 1, 99, 4])
    torch.testing.assert_close(sim.rig.cache(), before, equal_nan=True, atol=0, rtol=0)
    assert sim.rig.dispatcher.buckets == [1, 4, 10] and "3/3" in capsys.readouterr().err
    sim.step(request.verify(3, 2))


def test_propose_changes_none_of_its_inputs():
    sim = Simulation(Rig(random_head(), 3, create_backend("replay"), [4]))
    (request,) = sim.started(5)
    for rows in ([request.verify(3, 1)], [request.verify(3, 0), sim.request(9).prefill()]):
        batch = sim.advance(rows)
        tensors = tree_leaves(batch._replace(progress=()))
        copies = [tensor.clone() for tensor in tensors]
        sim.rig.propose(batch)
        torch.testing.assert_close(tensors, copies, equal_nan=True, atol=0, rtol=0)


def test_each_bucket_runs_only_the_steps_that_its_batches_want():
    """Batches of 1 and 2 want three drafts, of 3 and 4 one, and larger ones none."""
    graph, eager = (Rig(random_head(), 3) for _ in range(2))
    dummy_run(graph.dispatcher, create_backend("replay"), [2, 4, 8], schedule=[0, 3, 3, 1, 1] + [0] * 6)
    assert graph.dispatcher.buckets == [2, 4]
    sim = Simulation(graph, eager)
    requests = sim.started(5, 6, 7, 8, 9)
    for size, wanted, made in ((2, 3, 3), (5, 0, 0), (4, 1, 1), (2, 1, 3), (3, 2, 2), (1, 3, 3)):
        batch = sim.advance([request.verify(3, 1) for request in requests[:size]])
        drafts, all_three = graph.propose(batch, num_drafts=wanted), eager.propose(batch)
        assert torch.equal(drafts[:, :made], all_three[:, :made]) and (drafts[:, made:] == -1).all()
    assert graph.dispatcher.counts.of("replays") == {"2": 3, "4": 1}
