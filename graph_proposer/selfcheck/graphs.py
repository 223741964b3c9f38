"""Captures a bucket and compares its graph with eager, at lengths and accepted counts that the capture did not see."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from graph_proposer.capture.backend import Backend, OutOfResources
from graph_proposer.errors import describe
from graph_proposer.round.attention.gather import read_in_pieces
from graph_proposer.round.attention.reader import Context, QuantizedReader
from graph_proposer.round.attention.sliding import SlidingContext, SlidingWindow
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import Captured
from graph_proposer.round.ranks import FailedElsewhere, Scope
from graph_proposer.selfcheck.judge import MAX_INCONCLUSIVE, Judge
from graph_proposer.selfcheck.probe import Probes

LONG_CONTEXT = 600  # past the 512 keys at which some kernels change their tiling
SPLIT_CONTEXT = 17_000  # past two of the largest shares, 8,192 keys, that Ascend's attention gives one core


def reader_fault(probes: Probes, judge: Judge) -> str | None:
    """Returns a fault if the device's reader differs from the portable reader on long contexts."""
    reader = probes.round.readers[-1]
    portable = probes.plain_readers[-1].portable()
    if portable is reader:
        return None
    if isinstance(reader, QuantizedReader):  # this then checks its write too
        judge = replace(judge, dtype=reader.dtype)
    probes.write_drafts_own_context()
    # The longest context is alone in its batch. In a fuller batch, a kernel keeps its cores busy without splitting it.
    for wanted in ([LONG_CONTEXT, 1], [SPLIT_CONTEXT]):
        lengths = [max(1, min(length, probes.max_context)) for length in wanted]
        batch = probes.batch(lengths, survivors=[1] * len(lengths))
        table = batch.block_table[:, : lengths[0] // reader.block_size + 1].contiguous()
        context = Context(table, batch.positions[batch.query_starts].int(), lengths)
        some_keys = portable.keys[0, : len(lengths), :1]  # [num_reqs, 1, dim]
        query = some_keys.repeat(1, probes.round.head.weights.num_heads, 1)[:, None] / 4
        # The portable reader gathers a piece at a time, because the cache has already taken the device's memory.
        expected = read_in_pieces(portable, context, query, LONG_CONTEXT)
        found = reader.open(context)(query)
        if isinstance(reader, QuantizedReader):  # its rounding moves the scores, and not the count of the positions
            found, expected = (each._replace(lse=each.lse - math.log(lengths[0])) for each in (found, expected))
        if fault := judge.reading_fault(found, expected):
            return fault
    return None


def window_fault(probes: Probes, judge: Judge) -> str | None:
    """Returns a fault if a sliding layer reads its window wrongly.

    The window is a short one. In the draft's own, a fault at the edge would move the result too little to show.
    """
    round, layers = probes.round, probes.round.head.weights.layers
    reader = next((reader for reader, layer in zip(round.readers, layers, strict=True) if layer.sliding_window), None)
    if reader is None or reader.portable() is reader:
        return None
    probes.write_drafts_own_context()
    block_size = reader.block_size
    length = max(1, min(3 * block_size, probes.max_context))
    batch = probes.batch([length], survivors=[1])
    context = Context(batch.block_table, batch.context_lens(), [length])
    positions = batch.positions[None].int()
    query = reader.keys[0, :1, :1].repeat(round.k + 1, round.head.weights.num_heads, 1)[None] / 4
    for size in (2 * round.k + 2, 2 * round.k + 2 + block_size + 3):  # without a whole block, and with one
        arguments = context, SlidingWindow(size, round.k, block_size), torch.zeros_like(context.lengths)
        expected = SlidingContext(*arguments).open(reader.portable())(query, positions)
        found = round.head.operators.sliding_context(*arguments).open(reader)(query, positions)
        if fault := judge.reading_fault(found, expected, "a sliding window's attention"):
            return fault
    return None


class _Setback(NamedTuple):
    """A failed capture or comparison, as one rank saw it."""

    fault: str
    is_error: bool = False
    is_out_of_memory: bool = False
    exhausted: str | None = None  # what the backend ran out of


class GraphCheck:
    """Create it and use it within `probes.borrowing()`."""

    def __init__(
        self, dispatcher: Dispatcher, probes: Probes, judge: Judge, used_memory: Callable[[], int], capturing: Scope
    ) -> None:
        self.judged_every_probe = True
        self._dispatcher = dispatcher
        self._round = dispatcher.round
        self._probes = probes
        self._judge = judge
        self._ranks = judge.ranks
        self._used_memory = used_memory
        self._capturing = capturing
        probes.write_drafts_own_context()

    def capture(self, backend: Backend, bucket: int, steps: int) -> Captured:
        """Returns the bucket's row of the start-up table. The graph is kept only if it passes on every rank."""
        memory_before = self._used_memory()
        start = time.perf_counter()
        with self._capturing():  # leaving it may be a collective, so the ranks must agree on a failure first
            failure = self._attempt("capture", lambda: self._dispatcher.capture(backend, bucket, steps))
        seconds = time.perf_counter() - start
        row = Captured(bucket, seconds=seconds, memory_bytes=max(0, self._used_memory() - memory_before))
        failure = failure or self._attempt("comparison", lambda: self._fault(bucket, steps))
        if failure is None:
            return row._replace(speedup=self._speedup(bucket, steps))

        self._dispatcher.drop(bucket)
        # Each rank may have seen another side of the failure, and all must draw the same conclusion.
        is_error = self._ranks.any(failure.is_error)
        is_out_of_memory = self._ranks.any(failure.is_out_of_memory)
        is_exhausted = self._ranks.any(failure.exhausted is not None)
        if is_exhausted and not (is_error or is_out_of_memory):
            raise OutOfResources(failure.exhausted or "another rank has no room for the graph")
        return row._replace(fault=failure.fault, out_of_memory=is_out_of_memory and not is_error)

    def _attempt(self, name: str, work: Callable[[], str | None]) -> _Setback | None:
        """Returns a setback on every rank or on none. `work` may return a fault that the ranks have voted on."""
        try:
            with self._ranks.in_lockstep():
                fault = work() or self._ranks.agreed(None)
        except FailedElsewhere as error:
            return _Setback(f"{name} failed: {error}")
        except OutOfResources as error:
            return _Setback(f"{name} failed: {error}", exhausted=str(error))
        except Exception as error:
            self._ranks.any(True)  # this meets whichever vote the other ranks have reached
            is_short = _is_out_of_memory(error)
            return _Setback(f"{name} failed: {describe(error)}", is_error=not is_short, is_out_of_memory=is_short)
        return _Setback(fault) if fault else None

    def _fault(self, bucket: int, steps: int) -> str | None:
        width = self._round.k + 1
        limit = self._probes.max_context
        block_size = self._round.readers[0].block_size
        # A case is the context length of each row, and the number of positions that survived in the first row.
        cases = [
            # Long contexts.
            ([min(LONG_CONTEXT, limit) // (1 + row % 5) for row in range(bucket)], 1),
            # Fewer rows, so that the buffers' other rows are stale.
            ([min(3 * row, limit) % block_size for row in range((bucket + 1) // 2)], width),
            # A full bucket around the edge of a block.
            ([min(block_size + 1 - row % 3, limit) for row in range(bucket)], 2),
        ]
        if limit > LONG_CONTEXT:
            # One context that a kernel splits among its cores, which a replay has to switch to.
            cases.append(([min(SPLIT_CONTEXT, limit)], 1))
        for contexts, first_survivors in cases:
            survivors = [(first_survivors - 1 + row) % width + 1 for row in range(len(contexts))]
            if fault := self._fault_on(contexts, survivors, bucket, steps):
                return fault
        return None

    def _fault_on(self, contexts: list[int], survivors: list[int], bucket: int, steps: int) -> str | None:
        for _ in range(MAX_INCONCLUSIVE):  # with other tokens each time
            batch = self._probes.batch(contexts, survivors)
            lengths = self._round.fill(batch, bucket)
            if fault := self._ranks.agreed(None):  # a replay's collectives would wait for a rank that has failed
                return fault
            run_eagerly = partial(self._dispatcher.run_eagerly, lengths, steps)
            verdict = self._judge.compare(batch, self._dispatcher.replay(lengths), run_eagerly)
            self.judged_every_probe &= verdict.is_judged
            if verdict.fault or not verdict.inconclusive:
                break
        fault = verdict.fault or verdict.inconclusive
        return f"differs from eager: {fault}" if fault else None

    def _speedup(self, bucket: int, steps: int) -> float:
        # A probe had the same length, so the eager kernels for it are warm.
        context = min(self._round.readers[0].block_size + 1, self._probes.max_context)
        lengths = self._round.fill(self._probes.batch([context] * bucket, survivors=[1] * bucket), bucket)
        graph_seconds = _seconds(lambda: self._dispatcher.replay(lengths))
        return _seconds(lambda: self._dispatcher.run_eagerly(lengths, steps)) / graph_seconds


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator, CUDA's driver and a compiler each report a lack of memory with another type of error."""
    has_the_words = any(words in str(error).lower() for words in ("out of memory", "can't allocate memory"))
    return has_the_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _seconds(run: Callable[[], RoundOutputs]) -> float:
    start = time.perf_counter()
    run().drafts.cpu()  # waits for the device
    return time.perf_counter() - start
