"""Who drafts a step: one of our graphs, vLLM's stock speculator, or our round with no graph.

The choice depends only on numbers that every rank knows, so ranks that draft together always choose alike.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from graph_proposer.capture.buckets import fit_buckets, select_bucket
from graph_proposer.reasons import Fallback
from graph_proposer.round.projection import MEMORY_BOUND_ROWS
from graph_proposer.serving.settings import Settings

# Above MEMORY_BOUND_ROWS padding costs time, so a batch is padded by at most this factor if stock would pad it less.
MAX_PADDING = 1.3


class Drafter(Enum):
    OUR_GRAPH = "our graph"
    STOCK = "stock"
    OUR_EAGER_ROUND = "our eager round"


class Demand(NamedTuple):
    """What one step asks of the draft."""

    num_reqs: int
    num_drafts: int  # for each request. With none, the step only brings the draft's cache up to date
    needs_stock: Fallback | None = None  # set if the step holds something that our round cannot take


def route(demand: Demand, our_buckets: Sequence[int], stock_buckets: Sequence[int]) -> Drafter:
    """Both lists are sorted, and hold the batch sizes that have a graph."""
    if demand.needs_stock:
        return Drafter.STOCK
    if demand.num_drafts == 0:
        return Drafter.OUR_EAGER_ROUND
    ours = select_bucket(our_buckets, demand.num_reqs)
    stocks = select_bucket(stock_buckets, demand.num_reqs)
    if ours is None:
        return Drafter.OUR_EAGER_ROUND if stocks is None else Drafter.STOCK
    padding_costs = ours * (demand.num_drafts + 1) > MEMORY_BOUND_ROWS and ours > MAX_PADDING * demand.num_reqs
    if padding_costs and stocks is not None and stocks < ours:
        return Drafter.STOCK
    return Drafter.OUR_GRAPH


def batches_left_to_stock(
    schedule: Sequence[int], our_buckets: Sequence[int], stock_buckets: Sequence[int]
) -> list[int]:
    """Returns the batch sizes that `route` gives to stock. `schedule[n]` is how many drafts n requests want."""
    return [
        num_reqs
        for num_reqs in range(1, len(schedule))
        if route(Demand(num_reqs, schedule[num_reqs]), our_buckets, stock_buckets) is Drafter.STOCK
    ]


def with_gaps_filled(schedule: Sequence[int], our_buckets: Sequence[int], stock_buckets: Sequence[int]) -> list[int]:
    """Returns our buckets, and as many of stock's as it takes to leave no batch to stock."""
    buckets = list(our_buckets)
    while left := batches_left_to_stock(schedule, buckets, stock_buckets):
        buckets = sorted([*buckets, min(size for size in stock_buckets if size >= left[-1])])
    return buckets


def default_buckets(settings: Settings, target_buckets: Sequence[int], stock_buckets: Sequence[int]) -> list[int]:
    """Returns the target's batch sizes, and enough of stock's that stock needs no graphs of its own."""
    # Under PIECEWISE vLLM may resolve no decode sizes, and the draft is still captured whole.
    powers_of_two = [2**n for n in range(settings.max_num_reqs.bit_length() + 1)]
    buckets = fit_buckets(target_buckets or powers_of_two, settings.max_num_reqs)
    # Stock's later steps have graphs for larger batches than the target has, and at finer intervals.
    buckets += [size for size in stock_buckets if size > buckets[-1]]
    return with_gaps_filled(settings.schedule, buckets, stock_buckets)
