"""Drafts of several layers, where every fresh row is a query, against the cache-free reference."""

from functools import cache, partial

import pytest
from hypothesis import given

from graph_proposer.capture import inductor
from graph_proposer.capture.backend import create_backend
from graph_proposer.capture.regions import compile_regions
from graph_proposer.capture.trace import trace
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.devices import operators_for, reader_for
from tests.support import matrix
from tests.support.block_rig import block_simulation
from tests.support.deep import DeepSimulation, deep_rig, random_model
from tests.support.heads import random_head
from tests.support.rig import Rig

MIXED = None, 9, 20  # full attention, a window within a block and one across blocks


@cache
def rig(k, budget_bytes=1 << 28):
    reader = partial(GatherReader, budget_bytes=budget_bytes)
    return deep_rig(random_model(MIXED), k, create_backend("replay"), [2, 8], reader=reader)


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize("k", [1, 3])
def test_the_matrix(k, scenario):
    scenario(DeepSimulation(rig(k), host_slack=k))


def test_contexts_that_are_gathered_in_parts():
    matrix.block_boundaries(DeepSimulation(rig(3, budget_bytes=1)))


@given(schedule=matrix.SCHEDULES.map(lambda batches: batches[:5]))
def test_any_sequence_of_batches(schedule):
    matrix.play(DeepSimulation(rig(3)), schedule)


def test_a_prompt_needs_the_owners_prefill():
    sim = DeepSimulation(rig(3))
    with pytest.raises(ValueError, match="cannot ingest a step without `prefill`"):
        sim.rig.propose(sim.advance([sim.request(5).prefill()]))


class Regions:
    """Splits as the compiling backends do, and compiles nothing."""

    def __init__(self):
        self.num_compiled = 0
        self.num_runs = 0
        self.num_regions = 0

    def compile(self, region, _):
        def run(tensors):
            self.num_runs += 1
            return region.forward(*tensors)

        self.num_compiled += 1
        return run

    def capture(self, *args):
        module, inputs = trace(*args)
        run = compile_regions(module, inputs, self.compile)
        self.num_regions = self.num_runs  # compiling runs each of them once
        return lambda host_lengths: run(inputs) if run else module.forward(*inputs)


def test_regions_do_not_grow_with_depth_and_a_head_stays_whole():
    shallow, deep, head = Regions(), Regions(), Regions()
    deep_rig(random_model([None] * 8), 2, shallow, [2])
    matrix.every_accepted_count(DeepSimulation(deep_rig(random_model([None] * 12), 2, deep, [2])))
    Rig(random_head(), 5, head, [2])
    assert shallow.num_compiled == deep.num_compiled > 0 and head.num_compiled == 0
    assert deep.num_regions > shallow.num_regions


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "is_split"), [(5, False), (9, True)])
def test_a_block_draft_of_the_usual_depth_stays_whole(layers, is_split):
    regions, reader = Regions(), partial(reader_for, "inductor")
    block_simulation("dflash", 2, regions, [2], config={"num_hidden_layers": layers}, reader=reader)
    assert bool(regions.num_compiled) == is_split


@pytest.mark.slow
@pytest.mark.soak
def test_on_inductor_a_layer_compiles_once_a_step(monkeypatch):
    loaded, load = [], inductor.cached_build
    monkeypatch.setattr(inductor, "cached_build", lambda *args: loaded.append(args) or load(*args))
    kernels = {"operators": operators_for("inductor"), "reader": partial(reader_for, "inductor")}
    compiled = deep_rig(random_model([None] * 8), 2, create_backend("inductor"), [1, 4], **kernels)
    for scenario in (matrix.every_accepted_count, matrix.block_boundaries, matrix.every_batch_size):
        scenario(DeepSimulation(compiled))
    # Each step has its repeated layer and its end. The first also has its start, and a last layer of fewer rows.
    assert len(loaded) == 6 and compiled.dispatcher.counts.of("replays")["4"]
