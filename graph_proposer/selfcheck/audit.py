"""Runs some real rounds eagerly as well. A graph that disagrees is retired."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from graph_proposer.counts import Counts
from graph_proposer.dispatcher import Dispatcher, Review
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.selfcheck.graphs import Scope
from graph_proposer.selfcheck.judge import Judge

logger = logging.getLogger("vllm.graph_proposer")


class Audit:
    """Of each bucket, the `first` rounds and then one in `every`. Ranks count alike, so they audit together."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        judge: Judge,
        counts: Counts,
        every: int | None,
        first: int = 0,
        syncing: Scope = nullcontext,
    ) -> None:
        self._syncing = syncing  # tells a watchdog that waiting for the device is meant
        self._dispatcher, self._judge, self._counts, self._every, self._first = dispatcher, judge, counts, every, first
        self._rounds: Counter[int] = Counter()

    def review_if_due(self, bucket: int, num_reqs: int) -> Review | None:
        self._rounds[bucket] += 1
        rounds = self._rounds[bucket]
        due = rounds <= self._first or (self._every and rounds % self._every == 0)
        return partial(self._review, bucket, num_reqs) if due else None

    def _review(
        self, bucket: int, num_reqs: int, found: RoundOutputs, run_eagerly: Callable[[], RoundOutputs]
    ) -> RoundOutputs:
        expected = run_eagerly()
        with self._syncing():
            if self._judge.on_any_rank(not expected.states[:num_reqs].isfinite().all()):
                return expected  # the target has overflowed on some request, which says nothing about the graph
            fault = self._judge.fault(found, expected, num_reqs)
        self._counts.audit("mismatch" if fault else "passed")
        if fault:
            self._dispatcher.drop(bucket)
            self._counts.retired(self._dispatcher.buckets)
            logger.warning(
                "graph-proposer retired the graph of bucket %d, which differs from eager: %s. Buckets %s remain.",
                *(bucket, fault, self._dispatcher.buckets),
            )
        return expected  # even after a pass: a sampler has stored the logits of the last run
