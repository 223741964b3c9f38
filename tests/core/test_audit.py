"""What an audit must not take for a faulty graph."""

import torch

from graph_proposer.capture.backend import create_backend
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.judge import Judge
from tests.support import matrix
from tests.support.heads import random_head
from tests.support.rig import Rig
from tests.support.simulation import Simulation


def audited():
    rig = Rig(random_head(), 3, create_backend("replay"), [2, 8])
    proposer = rig.proposer
    proposer.audit = Audit(proposer.dispatcher, Judge(torch.float32), proposer.counts, every=1)
    return rig, proposer


def test_nan_in_rejected_rows_padded_rows_and_unwritten_slots():
    rig, proposer = audited()
    for scenario in matrix.SCENARIOS:
        scenario(Simulation(rig, host_slack=3))
    assert proposer.counts.audits == {"passed": proposer.counts.replays.total()}


def test_a_request_on_which_the_target_overflows():
    rig, proposer = audited()
    sim = Simulation(rig)
    (request,) = sim.started(5)
    request.states.fill_(torch.inf)
    proposer.propose(sim.advance([request.verify(3, 1)]))
    assert proposer.counts.audits == {"passed": 1} and proposer.dispatcher.buckets == [2, 8]
