"""Graph against eager against the cache-free reference, in drafts and in cache contents."""

import os
from functools import cache, partial
from itertools import product

import pytest
import torch
from hypothesis import given

from graph_proposer.capture.backend import create_backend
from graph_proposer.families.eagle3.maths import Eagle3
from graph_proposer.round.attention.cpu import CpuReader
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.devices import operators_for, reader_for
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.ranks import RankGroup
from tests.support import matrix
from tests.support.heads import EVERY_VARIANT, random_head, weights_of
from tests.support.rig import Rig
from tests.support.simulation import Simulation

BACKENDS = ["eager", "replay", pytest.param("inductor", marks=pytest.mark.slow)]
COMPILED_K = range(1, 6) if "SOAK_CYCLES" in os.environ else (3,)


def buckets(backend, k):
    """Each compiled graph costs half a minute."""
    if backend == "inductor":
        return [1, 4] if k == 3 else [4]
    return [1, 2, 4, 8]


@cache
def rigs(backend, k):
    head = random_head()
    kernels = {"operators": operators_for(backend), "reader": partial(reader_for, backend)}
    return Rig(head, k, create_backend(backend), buckets(backend, k), **kernels), Rig(head, k)


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize(
    ("backend", "k"),
    [
        *product(["eager", "replay"], range(1, 6)),
        *(pytest.param("inductor", k, marks=pytest.mark.slow) for k in COMPILED_K),
    ],
)
def test_graph_matches_eager_and_the_reference(backend, k, scenario):
    graph, eager = rigs(backend, k)
    before = graph.dispatcher.counts.of("replays")
    scenario(Simulation(graph, eager, host_slack=k))
    torch.testing.assert_close(graph.cache(), eager.cache(), equal_nan=True, atol=1e-5, rtol=1e-5)
    replays = graph.dispatcher.counts.of("replays") - before
    assert replays and not eager.dispatcher.counts.of("replays")
    if scenario is matrix.every_batch_size:
        assert sorted(map(int, replays)) == buckets(backend, k)


@pytest.mark.parametrize("backend", BACKENDS)
@given(schedule=matrix.SCHEDULES)
def test_no_sequence_of_batches_leaves_a_buffer_stale(backend, schedule):
    matrix.play(Simulation(*rigs(backend, 3), host_slack=3), schedule)


@pytest.mark.parametrize(
    "variant",
    [
        *({name: True} for name in EVERY_VARIANT),
        {"eagle_config": {"use_aux_hidden_state": False}},
        {"draft_vocab_size": 256},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
    ],
    ids=str,
)
def test_head_variants(variant):
    matrix.every_accepted_count(Simulation(Rig(random_head(**variant), 3, create_backend("replay"), [2])))


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize("kernels_of", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_bfloat16_up_to_ties(kernels_of, scenario):
    kernels = {"operators": operators_for(kernels_of), "reader": partial(reader_for, kernels_of)}
    scenario(Simulation(Rig(random_head(), 3, create_backend("replay"), [2, 8], dtype=torch.bfloat16, **kernels)))


@pytest.mark.parametrize("scenario", [matrix.the_length_limit, matrix.block_boundaries])
@pytest.mark.parametrize("window", [1, 16, 17, 500])
@pytest.mark.parametrize("reader", [GatherReader, pytest.param(CpuReader, marks=pytest.mark.slow)])
def test_a_window_drops_whole_leading_blocks(reader, window, scenario):
    head = random_head()
    graph, eager = (
        Rig(head, 3, create_backend("replay"), [4], window=window, reader=reader),
        Rig(head, 3, window=window),
    )
    scenario(Simulation(graph, eager, host_slack=3))


@pytest.mark.slow
def test_int8_compiled_is_int8_eager_and_near_the_reference():
    kernels = {"operators": operators_for("inductor", "int8"), "reader": CpuReader}
    graph, eager = Rig(random_head(), 2, create_backend("inductor"), [8], **kernels), Rig(random_head(), 2, **kernels)
    for scenario in matrix.SCENARIOS:
        scenario(Simulation(graph, eager, rounding=2**-7))  # int8 keeps as many bits as bfloat16
        # The two round differently, which now and then moves an input to the neighbouring integer.
        torch.testing.assert_close(graph.cache(), eager.cache(), equal_nan=True, atol=0.02, rtol=0)


def test_junk_from_a_collective_indexes_nothing_out_of_range():
    checkpoint = random_head()
    head = Eagle3(weights_of(checkpoint), Operators(), RankGroup(0, 2, lambda x: torch.full_like(x, -3.7e5)))
    assert Rig(checkpoint, 3, create_backend("replay"), [2], head=head).dispatcher.buckets == [2]


def test_a_gather_over_budget_reads_in_parts():
    three_rows = 3 * 96 * 2 * 2 * 32 * 4
    reader = partial(GatherReader, budget_bytes=three_rows)
    matrix.every_batch_size(Simulation(Rig(random_head(), 2, create_backend("replay"), [8], reader=reader)))
