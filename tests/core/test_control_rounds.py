"""Which rounds are controls, which rows count for them, and that ranks stay together."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from graph_proposer.reasons import NoControls
from graph_proposer.round.readback import Copier
from tests.support.control import Server, Traffic

WEIGHED = 80  # after 100 rounds: the last pooling was at round 96, and left out the last 16


def counted(server):
    return server.counts.of("control_rows"), server.counts.of("control_accepted")


def expected(server, slots_of):
    rows, accepted = Counter(), Counter()
    for number in range(WEIGHED):
        arm, slots = "control" if server.was_eager[number] else "graph", slots_of(number)
        rows[arm] += len(slots)
        accepted[arm] += int(server.accepted[number][slots].sum())
    return rows, accepted


def test_rows_are_credited_by_slot_to_the_round_that_drafted_them():
    server = Server(Traffic(0, 5)).run(100)
    assert counted(server) == expected(server, lambda number: list(range(5)))


def test_batches_that_take_turns_as_in_a_pipeline():
    server, turns = Server(Traffic(0, 5)), [[3, 0], [1], [4, 2]]
    for number in range(100):
        server.run_round(turns[number % 3])
    assert counted(server) == expected(server, lambda number: turns[number % 3])


def test_rows_that_lookup_replaced_do_not_count():
    copier = Copier(5, torch.device("cpu"))
    server = Server(Traffic(0, 5)).run(100, look_up=lambda slots: copier.start(torch.from_numpy(7 * (slots >= 3))))
    assert counted(server) == expected(server, lambda number: [0, 1, 2])


def test_a_new_request_does_not_inherit_the_drafts_of_its_slot():
    """A KV consumer may verify drafts in a request's first step."""
    server = Server(Traffic(0, 3))
    for _ in range(100):
        server.control.add_request(2)
        server.run_round()
    assert counted(server) == expected(server, lambda number: [0, 1])


def test_a_round_that_fits_no_graph_counts_for_neither_arm():
    server = Server(Traffic(0, 3))
    for number in range(100):
        server.graphs.last_round_had_graph = number % 2 == 0
        server.run_round()
    assert counted(server) == expected(server, lambda number: [] if number % 2 else [0, 1, 2])
    assert server.control.trial.rounds == WEIGHED // 2


def test_the_arms_follow_from_the_requests_alone():
    """Not from warm-up, from idle steps or from any generator that vLLM seeds."""
    first, second = Server(Traffic(0, 2)).run(100), Server(Traffic(1, 2)).run(37)
    second.control.reset()
    arms = []
    for _ in range(100):
        random.random()
        np.random.random()
        torch.rand(1)
        arms.append(second.run(1).was_eager[-1])
        assert not second.run(1, is_dummy=True).was_eager[-1]
    assert arms == first.was_eager and 35 < sum(arms) < 65


def test_a_copy_that_is_late_is_waited_for_and_not_left_out(monkeypatch):
    copy = Copier(2, torch.device("cpu")).start(torch.tensor([-1, -1]))  # as its buffer looks until then
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: copy._buffer.array.fill(5))
    assert copy.poll() is None and copy.result().tolist() == [5, 5]


def test_a_proof_thins_the_controls_and_an_update_begins_again():
    server = Server(Traffic(0, 32))
    server.rounds_to_a_verdict(4000)
    assert 3 <= sum(server.run(640).was_eager[-640:]) <= 20
    server.changes += 1
    assert sum(server.run(228).was_eager[-100:]) > 35 and not server.control.trial.is_proven
    server.rounds_to_a_verdict(4000)
    assert server.counts.of("audits") == {"passed": 2}


def test_retired_graphs_stay_retired():
    server = Server(Traffic(0, 8), loss=1).run(100)
    server.changes += 1
    assert all(server.run(50).run(5, is_dummy=True).was_eager[-55:]) and server.counts.of("audits") == {"mismatch": 1}


@pytest.mark.parametrize("reason", NoControls)
def test_a_set_up_that_is_left_out_is_told_why_once(reason, caplog, monkeypatch):
    monkeypatch.setattr("graph_proposer.serving.control.rounds.logger.handlers", [caplog.handler])
    monkeypatch.setattr("graph_proposer.serving.control.rounds.logger.propagate", False)
    with caplog.at_level("INFO", "vllm.graph_proposer"):
        server = Server(Traffic(0, 2), no_controls=reason).run(40)
    assert not any(server.was_eager) and caplog.text.count(reason.sentence) == 1


def test_ranks_that_see_different_things_take_the_same_arms():
    """One rank is idle at first, hears of an update late, and has sound graphs. The other's fail in the end."""
    barrier, offers = Barrier(2, timeout=60), [None, None]

    def run(rank):
        def sum_over_ranks(values, across_data_parallel):
            assert across_data_parallel
            offers[rank] = values
            barrier.wait()
            total = offers[0] + offers[1]
            barrier.wait()
            return total

        server, trials = Server(Traffic(rank, 4), drafts_in_lockstep=True), []
        server.graphs.sum_over_ranks = sum_over_ranks
        for number in range(900):
            server.changes += number == (100, 150)[rank]
            server.loss = float(rank == 0 and number > 250)
            server.run_round(is_dummy=number < (40, 200)[rank])
            trials.append(server.control.trial)
        return server.was_eager, len(set(trials) - {None}), server.counts.of("audits")

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, range(2))
    was_eager, num_trials, audits = first
    assert first == second and num_trials == 3 and audits == {"mismatch": 1}
    assert not any(was_eager[:40]), "vLLM may time the dummy steps of start-up"


@pytest.mark.parametrize("is_at_load", [True, False])
def test_an_engine_that_hands_over_later_than_its_peers_might_does_not_wait_for_them(is_at_load):
    server, sums = Server(Traffic(0, 2), shares_arms=True), []
    server.graphs.sum_over_ranks = lambda values, across_data_parallel: sums.append(across_data_parallel) or values
    if is_at_load:
        server.control.note_hand_over_at_load()
    server.run(20)
    assert sums == [is_at_load] * 2
