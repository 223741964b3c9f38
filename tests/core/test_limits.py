"""Input at each limit works, and input past it is refused by name."""

import pytest
import torch

from graph_proposer.capture.backend import create_backend
from graph_proposer.kernels.cuda.attention import paged_attention
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.operators.cpu import MAX_INT8_INPUTS, CpuOperators
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.serving.options import MAX_WINDOW
from tests.support import matrix
from tests.support.heads import random_head
from tests.support.rig import Rig
from tests.support.simulation import Simulation


def test_the_widest_window():
    sim = Simulation(Rig(random_head(), 3, create_backend("replay"), [2], window=MAX_WINDOW))
    matrix.every_accepted_count(sim)


def test_the_slots_of_the_cache():
    def round_over(blocks):
        cache = torch.zeros(1, 16, 2, 32).expand(blocks, -1, -1, -1)
        return StepwiseRound(
            Rig(random_head(), 3).head, [GatherReader(cache, cache)], k=3, max_num_reqs=1, max_blocks=6
        )

    round_over(2**27)
    with pytest.raises(ValueError, match="has 2147483664 slots, and the limit is 2147483648"):
        round_over(2**27 + 1)


@pytest.mark.slow
def test_the_inputs_of_an_int8_layer():
    widest = torch.ones(1, MAX_INT8_INPUTS)
    assert CpuOperators(int8=True).linear(Dense(widest))(widest).item() == pytest.approx(MAX_INT8_INPUTS)
    with pytest.raises(ValueError, match="133145 inputs, and the limit under int8 is 133144"):
        CpuOperators(int8=True).linear(Dense(torch.ones(1, MAX_INT8_INPUTS + 1)))


def test_the_offsets_of_the_triton_kernel():
    def attend(num_reqs, blocks):
        with torch.device("meta"):
            cache, table = torch.empty(9, 16, 8, 128), torch.empty(num_reqs, blocks)
            return paged_attention(torch.empty(num_reqs, 8, 8, 128), cache, cache, table, torch.empty(num_reqs), 1.0)

    assert attend(2**18, 2**13)[0].numel() == 2**31
    for past in ((2**18 + 1, 1), (2**18, 2**13 + 1)):
        with pytest.raises(ValueError, match="limit of 2147483648"):
            attend(*past)
