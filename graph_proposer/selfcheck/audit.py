"""Runs some real rounds eagerly as well, and retires a graph that disagrees with the eager run."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext

from graph_proposer.round.base import EagerRun, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.ranks import Scope
from graph_proposer.selfcheck.judge import MAX_INCONCLUSIVE, Judge

logger = logging.getLogger("vllm.graph_proposer")


class Audit:
    """Audits each bucket's `first` rounds that can be judged, and one round in `every` after that.

    All ranks count the same rounds, so they audit together.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        judge: Judge,
        every: int | None,
        first: int = 0,
        syncing: Scope = nullcontext,
        on_retiring: Callable[[int], None] = lambda bucket: None,
    ) -> None:
        self._dispatcher = dispatcher
        self._judge = judge
        self._every = every
        self._first = first
        self._syncing = syncing  # tells vLLM's watchdog that the wait for the device is intended
        self._on_retiring = on_retiring
        # These count by bucket.
        self._rounds: Counter[int] = Counter()
        self._judged: Counter[int] = Counter()
        self._inconclusive: Counter[int] = Counter()  # in a row. After each, the next round is audited too

    def __call__(self, bucket: int, batch: Batch, found: RoundOutputs, run_eagerly: EagerRun) -> RoundOutputs:
        self._rounds[bucket] += 1
        is_due = self._every and self._rounds[bucket] % self._every == 0
        if not (is_due or self._inconclusive[bucket] or self._judged[bucket] < self._first):
            return found
        dispatcher = self._dispatcher
        with self._syncing():
            verdict = self._judge.compare(batch, found, run_eagerly)
        self._judged[bucket] += verdict.is_judged
        self._inconclusive[bucket] = self._inconclusive[bucket] + 1 if verdict.inconclusive else 0
        fault = verdict.fault or (verdict.inconclusive if self._inconclusive[bucket] == MAX_INCONCLUSIVE else None)
        if fault:
            dispatcher.counts.audit("mismatch")
            dispatcher.drop(bucket)
            self._on_retiring(bucket)
            logger.warning(
                "graph-proposer retired the graph of bucket %d, which differs from eager: %s. Buckets %s remain.",
                bucket,
                fault,
                dispatcher.buckets,
            )
        else:
            dispatcher.counts.audit("passed" if verdict.is_judged and not verdict.inconclusive else "skipped")
        # Even after a pass, the eager drafts are used, because a sampler has stored the logits of the last run.
        return verdict.expected
