"""The batch sizes that get a graph."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


def fit_buckets(sizes: Iterable[int], max_size: int) -> list[int]:
    """Returns the sizes sorted, without repeats, and each cut to `max_size`."""
    return sorted({min(size, max_size) for size in sizes})


def thin_buckets(buckets: Sequence[int], limit: int) -> list[int]:
    """Returns at most `limit` of the sorted `buckets`, including the largest.

    They are spaced by about equal ratios, so that each pads its batches by about the same share.
    """
    if len(buckets) <= limit:
        return list(buckets)
    smallest, largest = buckets[0], buckets[-1]
    ideals = (smallest * (largest / smallest) ** (index / (limit - 1)) for index in range(limit - 1))
    return sorted({min(buckets, key=lambda size: abs(size - ideal)) for ideal in ideals} | {largest})


def select_bucket(buckets: Sequence[int], size: int) -> int | None:
    """Returns the smallest of the sorted `buckets` that holds `size` rows, if any does."""
    index = bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else None
