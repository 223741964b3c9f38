"""The seams through which the self-check sees a round, and the tolerance of a reader."""

import pytest
import torch

from graph_proposer.round.attention.reader import Attended
from graph_proposer.round.operators.portable import Operators
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.observers import Perturbing, Recording
from graph_proposer.selfcheck.picks import GreedyPicks
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.quantized import Unquantized
from graph_proposer.selfcheck.rounding import Perturb, relative_error
from tests.support.block_rig import block_simulation
from tests.support.heads import random_head
from tests.support.rig import Rig

K = 3
NO_PICKS = GreedyPicks(logits=None)


@pytest.fixture(params=["eagle3", "dflash", "dspark"])
def run(request):
    """Runs a round of that family eagerly, on one batch of two requests."""
    rig = Rig(random_head(), K) if request.param == "eagle3" else block_simulation(request.param, K).rig
    round = rig.dispatcher.round
    probes = Probes(round, NO_PICKS, num_blocks=2, max_context=64)
    with torch.inference_mode():
        probes.write_drafts_own_context()
        lengths = round.fill(probes.batch([5, 20], survivors=[1, K + 1]), size=2)
        yield lambda **observer: round.run_eagerly(lengths, **observer)


def test_recording_sees_every_stage_and_changes_nothing(run):
    recording = Recording()
    torch.testing.assert_close(run(observer=recording), run(), atol=0, rtol=0)
    names = {name for name, _ in recording.seen}
    assert names == {"queries", "keys", "values", "attention", "the MLP's input", "the next step's input"}


def test_a_perturbed_run_moves_a_little_and_keeps_the_drafts_that_it_is_given(run):
    plain = run()
    perturbed = run(observer=Perturbing(Perturb(torch.float16), plain.drafts))
    assert 0 < relative_error(perturbed.states, plain.states) < 0.05

    other_drafts = plain.drafts.flip(0)
    assert not torch.equal(other_drafts, plain.drafts)
    assert torch.equal(run(observer=Perturbing(Perturb(torch.float16), other_drafts)).drafts, other_drafts)


def test_without_quantization_every_operator_but_the_products_is_still_the_devices():
    inherited = {name for name, member in vars(Operators).items() if callable(member)}
    inherited -= {*vars(Unquantized), *vars(Unquantized(Operators()))}
    assert inherited == {"linear_max"}  # which calls `linear`


@pytest.mark.parametrize(("factor", "lse_shift", "is_fault"), [(1, 0, False), (1.05, 0, True), (1, 0.05, True)])
def test_a_reader_may_differ_by_rounding_alone(factor, lse_shift, is_fault):
    generator = torch.Generator().manual_seed(0)
    out = torch.randn(2, 1, 4, 32, generator=generator)
    lse = torch.randn(2, 1, 4, generator=generator)
    found = Attended((out * factor).bfloat16(), lse + lse_shift)
    assert bool(Judge(torch.bfloat16, NO_PICKS).reading_fault(found, Attended(out, lse))) == is_fault
