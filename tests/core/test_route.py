"""Who drafts a step, as a table."""

import pytest
from hypothesis import given, strategies as st

from graph_proposer.capture.buckets import select_bucket, thin_buckets
from graph_proposer.reasons import Fallback
from graph_proposer.serving.route import Demand, Drafter, batches_left_to_stock, route, with_gaps_filled

GRAPH, STOCK, EAGER = Drafter.OUR_GRAPH, Drafter.STOCK, Drafter.OUR_EAGER_ROUND
VLLMS_GRID = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)]


@pytest.mark.parametrize(
    ("demand", "ours", "stocks", "drafter"),
    [
        (Demand(3, 3), [1, 4], [1, 2, 3, 4], GRAPH),
        (Demand(3, 3, needs_stock=Fallback.MULTIMODAL), [1, 4], [], STOCK),
        (Demand(5, 3), [1, 4], [8], STOCK),
        (Demand(5, 3), [], [8], STOCK),
        (Demand(5, 3), [1, 4], [], EAGER),
        (Demand(9, 3), [1, 4], [8], EAGER),
        (Demand(5, 0), [1, 4], [8], EAGER),
        (Demand(2, 3), [32], [2, 32], GRAPH),  # padding is free while reading the weights sets the time
        (Demand(2, 15), [32], [2, 32], STOCK),
        (Demand(385, 3), [384, 1024], VLLMS_GRID, STOCK),
        (Demand(385, 3), [384, 1024], [], GRAPH),
        (Demand(385, 3), [384, 1024], [1024], GRAPH),  # stock would pad as far
        (Demand(788, 3), [384, 1024], VLLMS_GRID, GRAPH),
        (Demand(787, 3), [384, 1024], VLLMS_GRID, STOCK),
    ],
)
def test_who_drafts(demand, ours, stocks, drafter):
    assert route(demand, ours, stocks) is drafter


def test_no_large_batch_is_padded_far_by_cudas_default_buckets():
    ours = thin_buckets(VLLMS_GRID, 8)
    kept = set(range(33, 1025)) - set(batches_left_to_stock([3] * 1025, ours, VLLMS_GRID))
    assert kept and max(select_bucket(ours, size) / size for size in kept) <= 1.3


@given(st.sets(st.sampled_from(VLLMS_GRID), min_size=1, max_size=6))
def test_buckets_with_their_gaps_filled_leave_nothing_to_stock(wanted):
    buckets = with_gaps_filled([3] * 1025, sorted(wanted), VLLMS_GRID)
    assert wanted <= set(buckets) and len(buckets) < len(wanted) + 20
    assert not batches_left_to_stock([3] * 1025, buckets, VLLMS_GRID)
