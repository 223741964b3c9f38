"""Chooses the parts that draft, by what passes its check. The caller runs each attempt, so this needs no device.

Every list of parts is in order of preference, and ends with the most portable.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from graph_proposer.reasons import Failure
from graph_proposer.round.dummy_run import Captured


class StepDown(NamedTuple):
    reason: Failure
    to: str
    because: str


class Parts(NamedTuple):
    """Positions in the lists of kernels and of readers."""

    kernels: int
    reader: int


class Graphs(NamedTuple):
    """One attempt to capture every bucket."""

    backend: str
    reader: int
    rows: Sequence[Captured]

    @property
    def buckets(self) -> list[int]:
        return [row.bucket for row in self.rows if not row.fault]


def choose_parts(
    kernels: Sequence[str], readers: Sequence[str], fault_of: Callable[[Parts], str | None]
) -> tuple[Parts | None, list[StepDown]]:
    """Returns the first parts whose eager round is right, or None if stock must draft, and the steps down to them."""
    first_fault = None
    for parts in map(Parts._make, product(range(len(kernels)), range(len(readers)))):
        if fault := fault_of(parts):
            first_fault = first_fault or fault
            continue
        step_downs = []
        if parts.reader:
            because = f"{readers[0]} failed its check ({first_fault})"
            step_downs.append(StepDown(Failure.READER, readers[parts.reader], because))
        if parts.kernels:
            because = f"the device's kernels failed their check ({first_fault})"
            step_downs.append(StepDown(Failure.KERNELS, kernels[parts.kernels], because))
        return parts, step_downs
    because = f"the round differs from vLLM's draft module ({first_fault})"
    return None, [StepDown(Failure.SELF_CHECK, "stock", because)]


def choose_graphs(
    backends: Sequence[str], readers: Sequence[str], capture: Callable[[str, int], Sequence[Captured]]
) -> tuple[Graphs, list[StepDown]]:
    """Returns the first attempt whose buckets all pass, or else the one with the most graphs, and the steps down.

    Padding to the next bucket costs far less than a slower reader, so the next reader is tried only if no graph passed.
    """
    attempts: list[Graphs] = []
    step_downs = []
    for reader, backend in product(range(len(readers)), backends):
        attempts.append(Graphs(backend, reader, capture(backend, reader)))
        failed = [row for row in attempts[-1].rows if row.fault]
        tries_next_reader = reader < len(readers) - 1 and not any(attempt.buckets for attempt in attempts)
        has_next = backend != backends[-1] or tries_next_reader
        # A lack of memory is not this backend's fault, and the next backend would have no more memory.
        is_last = not has_next or all(row.out_of_memory for row in failed)
        if failed:
            where = f"{backend}, {readers[reader]}" if reader else backend
            step_downs.append(
                StepDown(
                    Failure.OUT_OF_MEMORY if failed[0].out_of_memory else Failure.GRAPH,
                    "the other buckets or eager" if is_last else "the next backend or reader",
                    f"bucket {failed[0].bucket} on {where} was dropped ({failed[0].fault})",
                )
            )
        if is_last:
            break
    return max(attempts, key=lambda attempt: len(attempt.buckets)), step_downs
