"""Sliding windows on each of Ascend's readers, with NaN in every slot outside the window."""

import pytest
import torch

from graph_proposer.capture.acl import AclBackend
from graph_proposer.round.attention.ascend import AscendGatherReader, BsndReader, HeadsFirstReader, TndReader
from graph_proposer.round.attention.fused_sliding import FusedSlidingContext
from graph_proposer.round.attention.reader import Context
from graph_proposer.round.attention.sliding import SlidingContext, SlidingWindow
from graph_proposer.round.operators.fused import FusedOperators
from graph_proposer.selfcheck.graphs import window_fault
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.picks import GreedyPicks
from graph_proposer.selfcheck.probe import Probes
from tests.ascend.support import triton_on_cpu
from tests.ascend.support.lowering import launches as launches, refusals
from tests.ascend.support.no_device import DEVICE
from tests.ascend.support.rigs import (
    BLOCK_SIZE,
    CORES,
    fa3_readers,
    flash_attn_readers,
    heads_first,
    interleaved,
    needs_stand_in,
)
from tests.support.block_rig import block_simulation
from tests.support.deep import DeepSimulation, deep_rig, random_model
from tests.support.windows import note_lengths_read, poison_outside_windows, slide_over_edges

K, WINDOW = 3, BLOCK_SIZE + 40
LONG = {"max_position_embeddings": 3 * BLOCK_SIZE, "head_dim": 64}
RIG = {"device": DEVICE, "dtype": torch.float16, "block_size": BLOCK_SIZE}


READERS = {
    "TND": lambda: TndReader,
    "BSND": lambda: BsndReader,
    "FA3": fa3_readers,
    "FlashAttn": flash_attn_readers,
    "gathering": lambda: AscendGatherReader,
}


def layer_after_layer(blocks, block_size, layers, dim, **where):
    """The rig takes layers of one KV head for the heads of one cache. Each layer's blocks are whole pages here."""
    return torch.empty(blocks, 2, layers, block_size, dim, **where).transpose(2, 3).unbind(1)


def host_slack(reader):
    return K if reader in ("FA3", "FlashAttn", "gathering") else 0


@pytest.mark.parametrize(("reader", "window"), [*((reader, WINDOW) for reader in READERS), ("TND", 2 * K + 2)])
def test_a_stepwise_draft(reader, window):
    parts = {"reader": READERS[reader](), "operators": FusedOperators(CORES), "allocate": interleaved}
    rig = deep_rig(random_model([window], **LONG), K, AclBackend(), [3, 5], **parts, **RIG)
    slide_over_edges(poison_outside_windows(DeepSimulation(rig, host_slack=host_slack(reader))), window)
    assert set(rig.dispatcher.counts.of("replays")) == {"3", "5"}


@pytest.mark.parametrize("reader", [x if x == "TND" else pytest.param(x, marks=pytest.mark.soak) for x in READERS])
def test_a_block_draft_of_sliding_and_full_layers(reader):
    config = LONG | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    config |= {"num_key_value_heads": 1, "causal": False}
    parts = {"operators": FusedOperators(CORES), "allocate": layer_after_layer}
    parts["reader"] = lambda keys, values: READERS[reader]()(keys, values)  # FA3 plans for each window by itself
    sim = block_simulation(
        "dspark", K, AclBackend(), [3, 5], config=config, host_slack=host_slack(reader), **parts, **RIG
    )
    slide_over_edges(poison_outside_windows(sim), WINDOW)
    assert set(sim.rig.dispatcher.counts.of("replays")) == {"3", "5"}


def test_the_self_check_sees_a_window_that_starts_one_position_late(monkeypatch):
    parts = {"reader": TndReader, "operators": FusedOperators(CORES), "allocate": interleaved}
    picks, read = GreedyPicks(logits=None), FusedSlidingContext._read
    probes = Probes(deep_rig(random_model([WINDOW], **LONG), K, **parts, **RIG).dispatcher.round, picks, 4, 10**6)
    with torch.inference_mode():
        assert window_fault(probes, Judge(torch.float16, picks)) is None
        monkeypatch.setattr(FusedSlidingContext, "_read", lambda *args: read(*args[:-1], args[-1] + 1))
        assert "a sliding window's attention" in window_fault(probes, Judge(torch.float16, picks))


def window_reads(
    lengths, window, query_len, heads, kv_heads, dim, device=DEVICE, dtype=torch.float16, reader=TndReader
):
    """Returns functions for our read of a window and for the portable one. The queries start 1 past each context."""
    width = max(lengths) // BLOCK_SIZE + 1
    order = (0, 1, 3, 2, 4) if reader is HeadsFirstReader else (0, 1, 2, 3, 4)
    cache = torch.empty_permuted((8, 2, BLOCK_SIZE, kv_heads, dim), order, dtype=dtype, device=device)
    keys, values = cache.normal_().unbind(1)
    table = torch.randint(8, (len(lengths), width), dtype=torch.int32, device=device)
    context = Context(table, torch.tensor(lengths, dtype=torch.int32, device=device), lengths)
    query = torch.randn(len(lengths), query_len, heads, dim, dtype=dtype, device=device)
    positions = context.lengths[:, None] + torch.arange(1, query_len + 1, dtype=torch.int32, device=device)
    arguments = context, SlidingWindow(window, query_len, BLOCK_SIZE), torch.zeros_like(context.lengths)
    return (
        lambda: FusedSlidingContext(*arguments, CORES).open(reader(keys, values))(query, positions),
        lambda: SlidingContext(*arguments).open(AscendGatherReader(keys, values))(query, positions),
    )


# (query_len, heads, kv_heads, dim): tiles that are padded, several tiles of queries, and several of heads.
SHAPES = [(1, 6, 2, 80), (7, 16, 2, 128), (3, 24, 1, 256)]


@pytest.mark.parametrize("interpret", [False, pytest.param(True, marks=needs_stand_in)], ids=["numpy", "Triton"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_edge_kernel_at_other_shapes(shape, interpret, monkeypatch):
    monkeypatch.setattr(triton_on_cpu.settings, "interpret", interpret)
    torch.manual_seed(0)
    ours, portable = window_reads([5, 201, 200 + BLOCK_SIZE - 5], 200, *shape)
    torch.testing.assert_close(ours(), portable(), atol=2e-3, rtol=2e-3, check_dtype=False)


@needs_stand_in  # on A2 and A3 such a cache needs vllm-ascend's own write
def test_a_cache_with_heads_before_positions():
    parts = {"reader": HeadsFirstReader, "operators": FusedOperators(CORES), "allocate": heads_first}
    rig = deep_rig(random_model([WINDOW], **LONG), K, AclBackend(), [3, 5], **parts, **RIG)
    slide_over_edges(poison_outside_windows(DeepSimulation(rig)), WINDOW)
    assert set(rig.dispatcher.counts.of("replays")) == {"3", "5"}


@needs_stand_in
@pytest.mark.parametrize("context", [700, 7000, 70_000])
@pytest.mark.parametrize("reader", [TndReader, BsndReader, HeadsFirstReader])
def test_exactly_the_window_is_read_however_long_the_context(reader, context, monkeypatch):
    window, dim, by_the_edge = 512, 64, []
    ours, _ = window_reads([context], window, query_len=1, heads=2, kv_heads=1, dim=dim, reader=reader)
    by_the_reader, load = note_lengths_read(reader, monkeypatch), triton_on_cpu.load

    def counting(pointer, mask=None, *others):
        if pointer.memory.size > 8 * BLOCK_SIZE * dim:  # the keys or the values
            by_the_edge.append(int(mask.sum()) / (2 * dim))
        return load(pointer, mask, *others)

    monkeypatch.setattr(triton_on_cpu._language, "load", counting)
    ours()
    # The query's own position and the one before it are in the tail.
    assert sum(by_the_reader) + sum(by_the_edge) == window - 2 and sum(by_the_edge) <= BLOCK_SIZE + 2


@needs_stand_in
def test_huaweis_compiler_lowers_the_kernels(launches):
    for shape in [(1, 32, 8, 128), (7, 8, 2, 128), (16, 16, 2, 256)]:
        ours, _ = window_reads([4000] * 8, 1024, *shape, device="meta", dtype=torch.bfloat16)
        ours()
    assert refusals(launches) == {("common_blocks", None), ("add_edge", None)}
