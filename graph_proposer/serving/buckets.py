"""Which batch sizes get a graph of ours."""

from collections.abc import Sequence

from graph_proposer.capture.buckets import fit_buckets
from graph_proposer.serving.route import with_gaps_filled
from graph_proposer.serving.settings import Settings


def default_buckets(settings: Settings, target_buckets: Sequence[int], stock_buckets: Sequence[int]) -> list[int]:
    """Returns the target's batch sizes, and enough of stock's that stock needs no graphs of its own."""
    # Under PIECEWISE vLLM may resolve no decode sizes, and the draft is still captured whole.
    powers_of_two = [2**n for n in range(settings.max_num_reqs.bit_length() + 1)]
    buckets = fit_buckets(target_buckets or powers_of_two, settings.max_num_reqs)
    # Stock's later steps have graphs for larger batches than the target has, and at finer intervals.
    buckets += [size for size in stock_buckets if size > buckets[-1]]
    return with_gaps_filled(settings.schedule, buckets, stock_buckets)
