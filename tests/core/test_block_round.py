"""The block round against the reference, with no vLLM. Rejected rows and unwritten slots hold NaN."""

import pytest

from graph_proposer.capture import cuda
from graph_proposer.capture.replay import ReplayBackend
from graph_proposer.round.attention.cuda import TritonReader
from tests.support import matrix
from tests.support.block_rig import block_simulation
from tests.support.cuda import needs_gpu, stand_in as stand_in
from tests.support.matrix import play_every_scenario

SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 12}
CASES = {
    "dflash": ("dflash", 3, {}),
    "dflash, sliding and causal": ("dflash", 5, {"config": SLIDING}),
    "dflash, under a window": ("dflash", 2, {"window": 16}),
    "dspark, reduced vocabulary": ("dspark", 4, {"config": {"draft_vocab_size": 150}}),
    "dspark, a block of one row": ("dspark", 1, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_drafts_and_cache_equal_the_reference(case):
    method, k, settings = CASES[case]
    simulation = block_simulation(method, k, ReplayBackend(), [1, 4], host_slack=k, **settings)
    play_every_scenario(simulation)
    assert set(simulation.rig.dispatcher.counts.of("replays")) == {"1", "4"}


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_the_traced_round_on_a_stand_in_for_a_cuda_graph(stand_in, method):
    matrix.every_accepted_count(block_simulation(method, 2, cuda.CudaBackend(), [3], reader=TritonReader, host_slack=2))


@needs_gpu
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_parity_on_a_gpu(method):
    simulation = block_simulation(
        method, 7, cuda.CudaBackend(), [1, 4], reader=TritonReader, device="cuda", host_slack=7
    )
    play_every_scenario(simulation)
