"""Drafts for a batch: picks a bucket, fills the buffers and replays one graph, or else works eagerly and counts why."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast as profiler_range  # record_function would dispatch operators

from graph_proposer.capture.backend import Backend, HostLengths, Replay, Unpadded
from graph_proposer.capture.buckets import select_bucket
from graph_proposer.reasons import Fallback
from graph_proposer.round.attention.state import AttentionState, Progress, classify
from graph_proposer.round.base import EagerRun, Prefill, Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.counts import Counts
from graph_proposer.round.observer import UNOBSERVED, Observer
from graph_proposer.round.overflow import OverflowWatch

# Sees each replay: its bucket, its batch, its outputs and a way to run it again eagerly. Returns the outputs to use.
AuditHook = Callable[[int, Batch, RoundOutputs, EagerRun], RoundOutputs]


class Plan(NamedTuple):
    """What a call to `propose` will do. The host decides it with no wait for the device."""

    ingest: bool  # whether to write the batch's keys and values eagerly, at their real size
    steps: int  # how many drafts are wanted, which may be none. A graph may make more
    rows: int  # how many rows the round runs on, padding included
    bucket: int | None  # the graph that runs the round, if one does
    fallback: Fallback | None  # why some of the work is eager


class Dispatcher:
    """Drafts eagerly until `dummy_run` has captured graphs."""

    def __init__(self, round: Round, counts: Counts | None = None, overflow: OverflowWatch | None = None) -> None:
        self.round = round
        self.counts = counts or Counts()
        self.overflow = overflow
        self.audit: AuditHook | None = None
        self.replay_timer: AbstractContextManager[object] = nullcontext()  # `tune` sets one
        self._graphs: dict[int, Replay] = {}  # by bucket
        self._steps: dict[int, int] = {}  # by bucket: how many drafts its graph makes
        self._serving: list[list[int]] = [[] for _ in range(round.head_steps + 1)]  # the results of `buckets_for`

    @property
    def buckets(self) -> list[int]:
        return self._serving[0]

    def buckets_for(self, num_drafts: int) -> list[int]:
        """Returns the buckets whose graphs make at least that many drafts."""
        return self._serving[num_drafts]

    @torch.inference_mode()
    def propose(self, batch: Batch, plan: Plan | None = None, prefill: Prefill | None = None) -> Tensor:
        """Brings the draft's cache up to date and returns [num_reqs, head_steps] tokens, or -1s if none are wanted.

        Only the first `plan.steps` columns count. The next call may overwrite the result.
        """
        plan = plan or self.plan(batch.progress)
        num_reqs = len(batch.progress.query_lens)
        self._count(plan, num_reqs)
        if plan.ingest:
            with profiler_range("graph_proposer: ingest"):
                self.round.ingest(batch, prefill)
            if not plan.steps:
                return batch.next_tokens.new_full((num_reqs, self.round.head_steps), -1)
            batch = batch.last_tokens(self.round.k + 1)  # now shaped like any decode batch, so the round still replays

        outputs = self._run(batch, plan)
        if not plan.ingest:
            # Outside the graph, because a compiler may copy a cache that it sees written.
            with profiler_range("graph_proposer: write"):
                self.round.write(outputs)
        elif self.overflow:
            self.overflow.look_at(outputs.states[:num_reqs])
        return outputs.drafts[:num_reqs]

    @torch.inference_mode()
    def rehearse(self, batch: Batch, plan: Plan) -> RoundOutputs:
        """Runs the round on a batch that only decodes, and leaves the cache as it is."""
        self._count(plan, len(batch.progress.query_lens))
        return self._run(batch, plan)

    def plan(self, progress: Progress, num_drafts: int | None = None, min_rows: int = 0) -> Plan:
        """Returns what `propose` will do. `min_rows` lets ranks whose batches differ run rounds of one size."""
        steps = self.round.head_steps if num_drafts is None else num_drafts
        prefill = _prefill_reason(progress)
        if not steps:
            return Plan(ingest=True, steps=0, rows=0, bucket=None, fallback=prefill or Fallback.NO_DRAFTS)
        rows = max(len(progress.query_lens), min_rows)
        bucket = select_bucket(self._serving[steps], rows)
        fallback = prefill
        if bucket is None:
            fallback = Fallback.OVERSIZE_BATCH if self.buckets else Fallback.NO_GRAPHS
        elif not isinstance(self._graphs[bucket], Unpadded):
            rows = bucket
        ingest = prefill is not None
        return Plan(ingest=ingest, steps=steps, rows=rows, bucket=bucket, fallback=fallback)

    def replay(self, host_lengths: HostLengths, bucket: int | None = None) -> RoundOutputs:
        """Replays a graph on what the buffers hold, by default the one of that many rows. It writes no cache."""
        with profiler_range("graph_proposer: replay"), self.replay_timer:
            return RoundOutputs(*self._graphs[bucket or len(host_lengths)](host_lengths))

    def run_eagerly(
        self, host_lengths: HostLengths, steps: int | None = None, observer: Observer = UNOBSERVED
    ) -> RoundOutputs:
        with profiler_range("graph_proposer: eager"):
            return self.round.run_eagerly(host_lengths, steps, observer)

    def capture(self, backend: Backend, bucket: int, steps: int) -> None:
        self._graphs[bucket] = self.round.capture(backend, bucket, steps)
        self._steps[bucket] = steps
        self._index_graphs()

    def drop(self, bucket: int) -> None:
        """Forgets a bucket's graph. The batches that it served then pad to the next bucket, or run eagerly."""
        self._graphs.pop(bucket, None)
        self._index_graphs()

    def _run(self, batch: Batch, plan: Plan) -> RoundOutputs:
        with profiler_range("graph_proposer: fill"):
            host_lengths = self.round.fill(batch, plan.rows)
        if plan.bucket is None:
            outputs = self.run_eagerly(host_lengths, plan.steps)
        else:
            outputs = self.replay(host_lengths, plan.bucket)
            if self.audit:
                again = partial(self.run_eagerly, host_lengths, self._steps[plan.bucket])
                outputs = self.audit(plan.bucket, batch, outputs, again)
        return outputs

    def _index_graphs(self) -> None:
        buckets = sorted(self._graphs)
        all_steps = range(self.round.head_steps + 1)
        self._serving = [[size for size in buckets if self._steps[size] >= steps] for steps in all_steps]

    def _count(self, plan: Plan, num_reqs: int) -> None:
        if plan.fallback is not None:
            self.counts.fallback(plan.fallback)
        if plan.bucket is not None:
            self.counts.replay(plan.bucket)
            if plan.rows > num_reqs:
                self.counts.padding(plan.bucket, plan.rows - num_reqs)


def _prefill_reason(progress: Progress) -> Fallback | None:
    if progress.all_decode:
        return None
    if classify(progress) is not AttentionState.ChunkedPrefill:
        return Fallback.PREFILL
    return Fallback.MIXED_BATCH if progress.is_mixed else Fallback.CHUNKED_PREFILL
