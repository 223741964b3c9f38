"""What an audit must not take for a faulty graph."""

import torch

from graph_proposer.capture.backend import create_backend
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.picks import GreedyPicks
from tests.support import matrix
from tests.support.heads import random_head
from tests.support.rig import Rig
from tests.support.simulation import Simulation


def audited(every=1, first=0):
    rig = Rig(random_head(), 3, create_backend("replay"), [2, 8])
    dispatcher, weights = rig.dispatcher, rig.head.weights
    in_target_vocabulary = torch.arange(len(weights.d2t)) + weights.d2t

    def logits(states):
        outside = states.new_full((len(states), weights.vocab_size), -torch.inf)
        return outside.index_copy(1, in_target_vocabulary, states @ weights.lm_head.layer.weight.T)

    dispatcher.audit = Audit(dispatcher, Judge(torch.float32, GreedyPicks(logits)), every, first)
    return rig, dispatcher


def test_nan_in_rejected_rows_padded_rows_and_unwritten_slots():
    rig, dispatcher = audited()
    for scenario in matrix.SCENARIOS:
        scenario(Simulation(rig, host_slack=3))
    assert dispatcher.counts.of("audits") == {"passed": dispatcher.counts.of("replays").total()}


def test_a_request_on_which_the_target_overflows():
    rig, dispatcher = audited()
    sim = Simulation(rig)
    (request,) = sim.started(5)
    request.states.fill_(torch.inf)
    dispatcher.propose(sim.advance([request.verify(3, 1)]))
    assert dispatcher.counts.of("audits") == {"passed": 1, "skipped": 1} and dispatcher.buckets == [2, 8]


def test_a_round_that_cannot_be_judged_spends_none_of_the_first_audits():
    rig, dispatcher = audited(every=None, first=2)
    sim = Simulation(rig)
    overflowing = sim.request(5)
    overflowing.states.fill_(torch.inf)
    for row in (overflowing.prefill(), overflowing.verify(3, 1), overflowing.verify(3, 1)):
        dispatcher.propose(sim.advance([row]))
    (request,) = sim.started(5)
    for _ in range(3):
        sim.step(request.verify(3, 1))
    assert dispatcher.counts.of("audits") == {"skipped": 3, "passed": 2}
