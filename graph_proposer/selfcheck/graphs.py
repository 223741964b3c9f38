"""Captures a bucket and holds its graph to eager, at lengths and accepted counts that the capture did not see."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from graph_proposer.capture.backend import Backend, OutOfResources
from graph_proposer.errors import describe
from graph_proposer.round.attention.gather import read_in_pieces
from graph_proposer.round.attention.reader import Context
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import Captured
from graph_proposer.round.ranks import FailedElsewhere, Scope
from graph_proposer.selfcheck.judge import MAX_INCONCLUSIVE, Judge
from graph_proposer.selfcheck.probe import Probes

LONG_CONTEXT = 600  # past the 512 keys at which some kernels change their tiling
SPLIT_CONTEXT = 17_000  # past two of the largest shares, 8,192 keys, that Ascend's attention gives one core


class _Setback(NamedTuple):
    """As one rank saw it."""

    fault: str
    is_error: bool = False
    is_out_of_memory: bool = False
    exhausted: str | None = None  # what the backend ran out of


class GraphCheck:
    """Use it within `probes.borrowing()`."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        probes: Probes,
        judge: Judge,
        used_memory: Callable[[], int] = int,
        capturing: Scope = nullcontext,
    ) -> None:
        self._dispatcher, self._round, self._probes = dispatcher, dispatcher.round, probes
        self._judge, self._ranks, self._used_memory, self._capturing = judge, judge.ranks, used_memory, capturing
        self.judged_every_probe = True
        # The draft's own keys and values, since attention over noise would be sharper or flatter than it ever is.
        rounds = [self._round.run_eagerly(self._fill([0], [self._round.k + 1], 1), steps=1) for _ in range(3)]
        keys, values = torch.cat([r.keys for r in rounds], 1), torch.cat([r.values for r in rounds], 1)
        probes.write_context(keys.nan_to_num(0, 0, 0), values.nan_to_num(0, 0, 0))  # a probe may have overflowed

    def reader_fault(self) -> str | None:
        """The device's reader against the portable one: over many blocks, then on one context that kernels split."""
        reader, weights = self._round.readers[-1], self._round.head.weights
        if reader.portable() is reader:
            return None
        for wanted in ([LONG_CONTEXT, 1], [SPLIT_CONTEXT]):  # alone, since a fuller batch keeps the cores busy unsplit
            lengths = [max(1, min(length, self._probes.max_context)) for length in wanted]
            batch = self._probes.batch(lengths, [1] * len(lengths))
            table = batch.block_table[:, : lengths[0] // reader.block_size + 1].contiguous()
            context = Context(table, batch.positions[batch.query_starts].int(), lengths)
            query = reader.keys[0, : len(lengths), :1].repeat(1, weights.num_heads, 1)[:, None] / 4
            # In pieces, because the cache has already taken the device's memory.
            expected = read_in_pieces(reader.portable(), context, query, LONG_CONTEXT)
            if fault := self._judge.reading_fault(reader.open(context)(query), expected):
                return fault
        return None

    def capture(self, backend: Backend, bucket: int, steps: int) -> Captured:
        """The graph is kept only if it passes on every rank."""
        memory, start = self._used_memory(), time.perf_counter()
        with self._capturing():  # leaving it may be a collective, so ranks must agree on a failure first
            failure = self._attempt("capture", lambda: self._dispatcher.capture(backend, bucket, steps))
        row = Captured(bucket, None, time.perf_counter() - start, max(0, self._used_memory() - memory))
        failure = failure or self._attempt("comparison", lambda: self._fault(bucket, steps))
        if failure is None:
            return row._replace(speedup=self._speedup(bucket, steps))

        self._dispatcher.drop(bucket)
        # Each rank may have seen another side of the failure, and they must draw one conclusion.
        causes = failure.is_error, failure.is_out_of_memory, failure.exhausted is not None
        is_error, is_out_of_memory, is_exhausted = map(self._ranks.any, causes)
        if is_exhausted and not (is_error or is_out_of_memory):
            raise OutOfResources(failure.exhausted or "another rank has no room for the graph")
        return row._replace(fault=failure.fault, out_of_memory=is_out_of_memory and not is_error)

    def _attempt(self, stage: str, work: Callable[[], str | None]) -> _Setback | None:
        """`work` may return a fault that the ranks have voted on. Every rank gets a failure, or none does."""
        try:
            with self._ranks.in_lockstep():
                fault = work() or self._ranks.agreed(None)
        except (FailedElsewhere, OutOfResources) as error:
            return _Setback(
                f"{stage} failed: {error}", exhausted=str(error) if isinstance(error, OutOfResources) else None
            )
        except Exception as error:
            self._ranks.any(True)  # meets whichever vote the other ranks have reached
            is_short = _is_out_of_memory(error)
            return _Setback(f"{stage} failed: {describe(error)}", is_error=not is_short, is_out_of_memory=is_short)
        return _Setback(fault) if fault else None

    def _fault(self, bucket: int, steps: int) -> str | None:
        width, limit = self._round.k + 1, self._probes.max_context
        long, edge = min(LONG_CONTEXT, limit), self._round.readers[0].block_size
        # Long contexts; then fewer rows, where the first batch's are stale; then a full bucket around a block's edge;
        # then one context that a kernel splits, which a replay has to switch to.
        for contexts, first_survivors in (
            ([long // (1 + index % 5) for index in range(bucket)], 1),
            ([min(3 * index, limit) % edge for index in range((bucket + 1) // 2)], width),
            ([min(edge + 1 - index % 3, limit) for index in range(bucket)], 2),
            *([([min(SPLIT_CONTEXT, limit)], 1)] if limit > LONG_CONTEXT else []),
        ):
            survivors = [(first_survivors - 1 + index) % width + 1 for index in range(len(contexts))]
            if fault := self._fault_on(contexts, survivors, bucket, steps):
                return fault
        return None

    def _fault_on(self, contexts: list[int], survivors: list[int], bucket: int, steps: int) -> str | None:
        for _ in range(MAX_INCONCLUSIVE):  # with other tokens each time
            batch = self._probes.batch(contexts, survivors)
            lengths = self._round.fill(batch, bucket)
            if fault := self._ranks.agreed(None):  # a replay's collectives would wait for a rank that has failed
                return fault
            again = partial(self._dispatcher.run_eagerly, lengths, steps)
            verdict = self._judge.compare(batch, self._dispatcher.replay(lengths), again)
            self.judged_every_probe &= verdict.is_judged
            if verdict.fault or not verdict.inconclusive:
                break
        fault = verdict.fault or verdict.inconclusive
        return fault and f"differs from eager: {fault}"

    def _speedup(self, bucket: int, steps: int) -> float:
        context = min(self._round.readers[0].block_size + 1, self._probes.max_context)  # as the last probe's: warm
        lengths = self._fill([context] * bucket, [1] * bucket, bucket)
        graph_seconds = _seconds(lambda: self._dispatcher.replay(lengths))
        return _seconds(lambda: self._dispatcher.run_eagerly(lengths, steps)) / graph_seconds

    def _fill(self, contexts: list[int], survivors: list[int], size: int) -> list[int]:
        return self._round.fill(self._probes.batch(contexts, survivors), size)


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator, CUDA's driver and a compiler each say so in an error of their own type."""
    has_the_words = any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))
    return has_the_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _seconds(run: Callable[[], RoundOutputs]) -> float:
    start = time.perf_counter()
    run().drafts.cpu()  # waits for the device
    return time.perf_counter() - start
