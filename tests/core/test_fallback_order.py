"""What drafts, for each way that the self-check's attempts can come out."""

import pytest

from graph_proposer.round.dummy_run import Captured
from graph_proposer.selfcheck.fallback_order import Parts, choose_graphs, choose_parts

KERNELS, READERS = ["fused", "plain torch"], ["paged", "older paged", "gathering"]


@pytest.mark.parametrize(
    ("is_faulty", "expected", "steps"),
    [
        (lambda parts: False, (0, 0), []),
        (lambda parts: parts.reader == 0, (0, 1), [("reader", "older paged")]),
        (lambda parts: parts.reader < 2, (0, 2), [("reader", "gathering")]),
        (lambda parts: parts.kernels == 0, (1, 0), [("kernels", "plain torch")]),
        (lambda parts: parts != (1, 2), (1, 2), [("reader", "gathering"), ("kernels", "plain torch")]),
        (lambda parts: True, None, [("self_check", "stock")]),
    ],
)
def test_only_the_part_that_is_to_blame_is_given_up(is_faulty, expected, steps):
    parts, taken = choose_parts(KERNELS, READERS, lambda parts: f"fault in {parts}" if is_faulty(parts) else None)
    assert parts == expected and [(step.reason.label, step.to) for step in taken] == steps
    assert all(f"fault in {Parts(0, 0)}" in step.because for step in taken)


# Each attempt is a letter for each of the buckets 1, 2 and 4: passed, faulty, or out of memory.
@pytest.mark.parametrize(
    ("attempts", "expected", "reasons"),
    [
        (["ppp"], ("torchair", 0, [1, 2, 4]), []),
        (["pfp", "ppp"], ("acl", 0, [1, 2, 4]), ["graph"]),
        (["pfp", "ffp"], ("torchair", 0, [1, 4]), ["graph", "graph"]),
        (["fff", "fpp"], ("acl", 0, [2, 4]), ["graph", "graph"]),
        (["fff", "fff", "ppp"], ("torchair", 1, [1, 2, 4]), ["graph", "graph"]),
        (["mpp"], ("torchair", 0, [2, 4]), ["out_of_memory"]),
        (["mfp", "ppp"], ("acl", 0, [1, 2, 4]), ["out_of_memory"]),
        (["fff"] * 4, ("torchair", 0, []), ["graph"] * 4),
    ],
    ids=[
        *("all pass", "the next backend", "most graphs", "good graphs keep their reader", "the next reader"),
        *("no memory", "a fault beside a shortage", "none"),
    ],
)
def test_the_graphs_that_are_kept(attempts, expected, reasons):
    left = iter(attempts)

    def capture(backend, reader):
        results = zip([1, 2, 4], next(left), strict=True)
        return [Captured(size, None if x == "p" else "planted", out_of_memory=x == "m") for size, x in results]

    best, steps = choose_graphs(["torchair", "acl"], ["paged", "gathering"], capture)
    assert (best.backend, best.reader, best.buckets) == expected and [step.reason.label for step in steps] == reasons
    assert next(left, None) is None
