"""One graph for any number of rows. The parity tests run the compiled ones."""

import pytest
import torch

from graph_proposer.capture.any_rows import trace_for_any_rows
from graph_proposer.capture.backend import Unpadded
from tests.support import matrix
from tests.support.capture_inputs import Inputs
from tests.support.heads import random_head
from tests.support.rig import Rig
from tests.support.simulation import Simulation

BUFFER = torch.randn(7, 4)


def with_sizes(inputs, host_lengths):
    rows = len(host_lengths)
    flat = (inputs.x + BUFFER[:rows].flip(1)).view(rows * 4)  # it closes over rows of its own too
    return (flat[torch.arange(rows * 4 + 2).clamp(max=rows * 4 - 1)],)


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_sizes_follow_the_rows(rows):
    graph = trace_for_any_rows(with_sizes, Inputs(BUFFER[:1]))
    expected = with_sizes(Inputs(BUFFER[:rows]), [0] * rows)
    torch.testing.assert_close(graph.module(*graph.inputs_for(rows)), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda inputs, lengths: (inputs.x.sin() if len(lengths) > 2 else inputs.x.cos(),),
        lambda inputs, lengths: (inputs.x.sin() if len(lengths) > 6 else inputs.x.cos(),),
        lambda inputs, lengths: (inputs.x * (1 / len(lengths)),),
        lambda inputs, lengths: (inputs.x + torch.tensor(lengths)[:, None],),
    ],
    ids=["another operator", "another for many rows", "another factor", "another tensor"],
)
def test_a_function_that_changes_more_than_its_sizes_is_refused(function):
    assert trace_for_any_rows(function, Inputs(BUFFER)) is None


class UncompiledBackend:
    def capture(self, function, buffers, host_lengths):
        graph = trace_for_any_rows(function, buffers)
        return Unpadded(lambda lengths: graph.module(*graph.inputs_for(len(lengths))))


def test_one_graph_drafts_for_every_batch_with_no_padding():
    rig = Rig(random_head(), 2, UncompiledBackend(), [8])
    matrix.every_batch_size(Simulation(rig))
    counts = rig.dispatcher.counts
    assert counts.of("replays")["8"] >= 8 and not counts.of("padded_rows")
