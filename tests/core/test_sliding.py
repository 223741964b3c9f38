"""Sliding windows on the readers that mask them: the portable one, the CPU's and CUDA's."""

import pytest

from graph_proposer.capture.replay import ReplayBackend
from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.attention.cuda import TritonReader
from graph_proposer.round.attention.gather import GatherReader
from tests.support.block_rig import block_simulation
from tests.support.cuda import DEVICE
from tests.support.deep import DeepSimulation, deep_rig, random_model
from tests.support.windows import note_lengths_read, poison_outside_windows, slide_over_edges

K, WINDOW = 2, 21
READERS = {GatherReader: "cpu", CpuReader: "cpu", TritonReader: DEVICE}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW, "num_key_value_heads": 1}


@pytest.mark.parametrize("reader", READERS)
def test_a_stepwise_draft_reads_no_slot_outside_its_windows(reader):
    rig = deep_rig(random_model([WINDOW, 2 * K + 2]), K, reader=reader, device=READERS[reader])
    slide_over_edges(poison_outside_windows(DeepSimulation(rig, host_slack=K)), WINDOW, rounds=2)


@pytest.mark.parametrize("reader", READERS)
def test_nor_does_a_block_draft(reader):
    sim = block_simulation("dspark", K, config=MIXED, reader=reader, device=READERS[reader], host_slack=K)
    slide_over_edges(poison_outside_windows(sim), WINDOW, rounds=3)


def test_a_sliding_window_within_the_window_option():
    sim = block_simulation("dflash", K, ReplayBackend(), [5], config=MIXED | {"causal": False}, window=17)
    slide_over_edges(poison_outside_windows(sim), 2 * WINDOW)


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_is_given_the_window_and_less_than_a_block_more(reader, monkeypatch):
    sim = DeepSimulation(deep_rig(random_model([WINDOW]), K, reader=reader, device=READERS[reader]))
    requests = sim.started(2 * WINDOW, 4 * WINDOW)
    lengths = note_lengths_read(reader, monkeypatch)
    sim.step(*(request.verify(K, 1) for request in requests))
    assert len(lengths) == K * len(requests) and all(WINDOW <= each < WINDOW + sim.block_size for each in lengths)
