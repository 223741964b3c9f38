"""How soon control rounds come to a verdict, and how seldom to a wrong one. `make soak` raises the counts."""

import os
from statistics import median

import numpy as np
import pytest

from graph_proposer.serving.control import rounds
from graph_proposer.serving.control.evidence import MARGIN, Alarm, Outcomes, Proof
from graph_proposer.serving.control.trial import Trial
from tests.support.control import K, Server, Traffic

SCALE = int(os.environ.get("SOAK_SERVERS", 1))  # multiplies the number of servers
LIFETIME = int(os.environ.get("SOAK_LIFETIME", 3000))  # of a server that is watched for false alarms, in rounds
LOOSE = 0.1  # a level at which a few servers can show whether the bound holds


def verdicts(monkeypatch, servers, *, batch, loss, limit):
    """Returns each server's rounds to its first verdict, and which verdicts there were."""
    needed, results = [], set()
    for seed in range(servers * SCALE):
        monkeypatch.setattr(rounds, "SEED", seed)
        server = Server(Traffic(seed, batch), loss=loss)
        needed.append(server.rounds_to_a_verdict(limit))
        results |= set(server.counts.of("audits"))
    print(f"batch {batch}, loss {loss}: median {median(needed)}, most {max(needed)} rounds of {len(needed)} servers")
    return needed, results


def test_a_graph_that_accepts_nothing_is_retired_within_300_rounds_at_batch_1(monkeypatch):
    needed, results = verdicts(monkeypatch, 30, batch=1, loss=1, limit=300)
    assert max(needed) <= 300 and results == {"mismatch"}


def test_a_loss_of_3_percent_is_caught_within_2000_rounds_at_batch_32(monkeypatch):
    needed, results = verdicts(monkeypatch, 7, batch=32, loss=0.03, limit=4000)
    assert median(needed) <= 2000 and results == {"mismatch"}


def test_sound_graphs_are_proven(monkeypatch):
    needed, results = verdicts(monkeypatch, 3, batch=32, loss=0, limit=4000)
    assert median(needed) <= 2000 and results == {"passed"}


def test_a_fault_that_starts_after_the_proof_is_caught():
    server = Server(Traffic(0, 32))
    assert server.rounds_to_a_verdict(4000) <= 4000
    server.loss = 1
    assert server.rounds_to_a_verdict(1000) <= 1000
    assert server.counts.of("audits") == {"passed": 1, "mismatch": 1}


def outcomes_of(traffic, one_in, loss=0.0):
    """Of one period between two poolings. The batch size changes from round to round."""
    count = max(rounds.MIN_PERIOD, 2 * one_in)
    is_control = traffic.rng.random(count) < 1 / one_in
    accepted = traffic.draw(count)
    accepted = np.where(is_control[:, None], accepted, traffic.lose(accepted, loss))
    rows = traffic.rng.integers(1, traffic.batch + 1, count)
    in_batch = np.arange(traffic.batch) < rows[:, None]
    return Outcomes(np.full(count, 1 / one_in), is_control, rows, (accepted * in_batch).sum(axis=1))


@pytest.mark.parametrize("loss", [0, MARGIN], ids=["sound", "faulty"])
def test_false_alarms_stay_within_their_bound(loss):
    """At the same level the alarm does fire for a fault. Each server has two weight updates."""
    alarms, servers = 0, (10 if loss else 100) * SCALE
    for seed in range(servers):
        traffic, alarm = Traffic(seed, 32), Alarm(false_alarms=LOOSE, horizon=LIFETIME)
        for _ in range(3):
            trial = Trial(K, None, alarm)
            while trial.rounds < LIFETIME // 3 and not alarm.has_fired:
                outcomes = outcomes_of(traffic, trial.one_in, loss)
                trial.weigh(outcomes, len(outcomes.rows))
        alarms += alarm.has_fired
    print(f"loss {loss}: {alarms} alarms in {servers} servers of {LIFETIME} rounds, at a level of {LOOSE}")
    assert alarms >= 0.8 * servers if loss else alarms <= LOOSE * servers


def test_false_proofs_stay_within_their_bound():
    proofs, servers = 0, 60 * SCALE
    for seed in range(servers):
        traffic, proof = Traffic(seed, 32), Proof(K, false_proofs=LOOSE)
        for _ in range(100):
            proof.weigh(outcomes_of(traffic, 2, loss=MARGIN), usual=0.5)
            if proof.holds:
                proofs += 1
                break
    print(f"{proofs} false proofs in {servers} servers, at a level of {LOOSE}")
    assert proofs <= LOOSE * servers


def test_graphs_that_fail_only_a_few_large_batches_are_seldom_proven():
    """Those are 3% of the rounds and a third of the rows. The graphs lose 6% of the acceptance length of all rows."""
    proofs, servers = 0, 20 * SCALE
    for seed in range(servers):
        rng, trial = np.random.default_rng(seed), Trial(K, None, Alarm())
        while trial.rounds < 4000:
            share = np.full(32, 1 / trial.one_in)
            is_control, is_large = rng.random(32) < share, rng.random(32) < 0.03
            rows = np.where(is_large, 256, 16)
            accepted = rng.binomial(K * rows, np.where(is_large & ~is_control, 0.5, 0.7))
            trial.weigh(Outcomes(share, is_control, rows, accepted), 32)
        proofs += trial.is_proven
    assert proofs <= LOOSE * servers


@pytest.mark.parametrize(("audit", "first", "last"), [(None, 2, 64), (1000, 2, 64), (10, 2, 10), (1, 2, 2)])
def test_the_share_falls_even_if_no_row_ever_counts(audit, first, last):
    trial, nothing = Trial(K, audit, Alarm()), Outcomes(*[np.zeros(0)] * 4)
    assert trial.one_in == first
    trial.weigh(nothing, 32_768)
    assert trial.one_in == last and not trial.is_proven
