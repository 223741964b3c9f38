"""The Ascend path against eager and the cache-free reference, in drafts and in cache contents."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings

from graph_proposer.capture.acl import AclBackend
from graph_proposer.round.attention.ascend import AscendGatherReader, HeadsFirstReader
from tests.ascend.support.rigs import (
    BLOCK_SIZE,
    ascend_rig,
    fa3_readers,
    flash_attn_readers,
    heads_first,
    needs_stand_in,
    separate,
    small_head,
    unfused,
)
from tests.support import matrix
from tests.support.heads import EVERY_VARIANT
from tests.support.simulation import Simulation

BUCKETS = [1, 2, 4, 8]


@cache
def rigs(k):
    head = small_head(max_position_embeddings=2 * BLOCK_SIZE + 16)  # chunked_prefill_beside_decodes needs two blocks
    return ascend_rig(head, k, AclBackend(), BUCKETS), ascend_rig(head, k, **unfused())


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
@pytest.mark.parametrize("k", [1, 3, *(pytest.param(k, marks=pytest.mark.soak) for k in (2, 4, 5))])
def test_fused_graphs_and_the_unfused_eager_round_match_the_reference(k, scenario):
    graph, eager = rigs(k)
    before = graph.dispatcher.counts.of("replays")
    scenario(Simulation(graph, eager))
    replays = graph.dispatcher.counts.of("replays") - before
    assert replays and not eager.dispatcher.counts.of("replays")
    if scenario is matrix.every_batch_size:
        assert sorted(map(int, replays)) == BUCKETS


@settings(max_examples=10)
@given(schedule=matrix.SCHEDULES)
def test_no_sequence_of_batches_leaves_a_length_stale(schedule):
    matrix.play(Simulation(rigs(3)[0]), schedule)


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
def test_the_gather_reader_needs_no_exact_host_lengths(scenario):
    # In float32 there are no ties, so this also holds the fused operators to the exact drafts.
    head = small_head(max_position_embeddings=2 * BLOCK_SIZE + 16)
    rig = ascend_rig(head, 3, AclBackend(), [2, 8], reader=AscendGatherReader, dtype=torch.float32)
    scenario(Simulation(rig, host_slack=3))


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
def test_nor_does_fa3(scenario):
    head = small_head(max_position_embeddings=2 * BLOCK_SIZE + 16)
    scenario(Simulation(ascend_rig(head, 2, AclBackend(), [2, 8], reader=fa3_readers()), host_slack=2))


@pytest.mark.parametrize("scenario", matrix.SCENARIOS)
def test_nor_does_the_950s_flash_attn(scenario):
    head = small_head(max_position_embeddings=2 * BLOCK_SIZE + 16)
    scenario(Simulation(ascend_rig(head, 2, AclBackend(), [8], reader=flash_attn_readers()), host_slack=2))


@needs_stand_in  # on A2 and A3 such a cache needs vllm-ascend's own write
@pytest.mark.parametrize("operator", ["fused attention", "FlashAttn", "gathering"])
def test_a_cache_with_heads_before_positions(operator):
    readers = {"fused attention": HeadsFirstReader, "gathering": AscendGatherReader}
    reader = readers.get(operator) or flash_attn_readers(has_heads_first=True)
    rig = ascend_rig(small_head(), 3, AclBackend(), [4], reader=reader, allocate=heads_first)
    matrix.block_boundaries(Simulation(rig))


def test_fused_attention_does_need_them():
    with pytest.raises(AssertionError, match="drafted"):
        matrix.every_accepted_count(Simulation(rigs(3)[0], host_slack=3))


@pytest.mark.parametrize(
    ("variant", "setting"),
    [
        (EVERY_VARIANT, {}),
        ({"head_dim": 128}, {"dtype": torch.bfloat16}),
        ({"head_dim": 80}, {}),
        ({"num_key_value_heads": 1}, {}),
        ({}, {"allocate": separate}),
        ({}, unfused()),
        ({}, {"window": 1}),
    ],
    ids=["every variant", "bfloat16", "head size 80", "one KV head", "separate keys and values", "unfused", "a window"],
)
def test_other_heads_and_caches(variant, setting):
    matrix.block_boundaries(Simulation(ascend_rig(small_head(**variant), 3, AclBackend(), [4], **setting)))
