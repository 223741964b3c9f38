"""The batch sizes that get a graph."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


def fit_buckets(sizes: Iterable[int], max_size: int) -> list[int]:
    """Sorted and distinct. A size that no batch can fill becomes the largest that one can."""
    return sorted({min(size, max_size) for size in sizes})


def thin_buckets(buckets: Sequence[int], limit: int) -> list[int]:
    """At most `limit` of the sorted `buckets`, the largest among them, spaced so that padding costs each alike."""
    if len(buckets) <= limit:
        return list(buckets)
    smallest, largest = buckets[0], buckets[-1]
    ideals = (smallest * (largest / smallest) ** (index / (limit - 1)) for index in range(limit - 1))
    return sorted({min(buckets, key=lambda size: abs(size - ideal)) for ideal in ideals} | {largest})


def select_bucket(buckets: Sequence[int], size: int) -> int | None:
    """The smallest of the sorted `buckets` that holds `size` rows."""
    index = bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else None
