"""Captures a bucket and holds its graph to eager, at lengths and accepted counts that the capture did not see."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from capture.backend import Backend, OutOfResources
from graph_proposer.attention.reader import Context
from graph_proposer.checking.judge import Judge
from graph_proposer.checking.probe import Probes
from graph_proposer.draft.round import RoundOutputs

logger = logging.getLogger("vllm.graph_proposer")

LONG_CONTEXT = 600  # past the 512 keys at which some kernels change their tiling


class Captured(NamedTuple):
    """A row of the start-up table."""

    bucket: int
    fault: str | None = None  # why the graph was dropped
    seconds: float = 0.0
    memory_bytes: int = 0
    speedup: float | None = None  # over eager. It decides nothing, since ranks would time differently
    out_of_memory: bool = False


class GraphCheck:
    """Use it within `probes.borrowing_blocks()`."""

    def __init__(
        self,
        probes: Probes,
        judge: Judge,
        used_memory: Callable[[], int] = int,
        capturing: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._capturing = capturing
        self._probes, self._dispatcher, self._judge, self._used_memory = probes, probes.dispatcher, judge, used_memory
        # The draft's own keys and values, since attention over noise would be sharper or flatter than it ever is.
        width = self._dispatcher.k + 1
        rounds = [self._dispatcher.run_eagerly(self._fill([0], [width], 1), steps=1) for _ in range(3)]
        probes.write_context(torch.cat([r.keys for r in rounds], 1), torch.cat([r.values for r in rounds], 1))

    def reader_fault(self) -> str | None:
        """The device's reader against the portable one, over a context of many blocks."""
        reader, weights = self._dispatcher.readers[-1], self._dispatcher.head.weights
        if reader.portable() is reader:
            return None
        batch = self._probes.batch([min(LONG_CONTEXT, self._probes.max_context), 0], [1, 1])
        lengths = batch.progress.context_lens.tolist()
        table = batch.block_table[:, : lengths[0] // reader.block_size + 1].contiguous()
        context = Context(table, batch.positions[batch.query_starts].int(), lengths)
        query = reader.keys[0, :2, :1].repeat(1, weights.num_heads, 1)[:, None] / 4
        return self._judge.reading_fault(*(each.open(context)(query) for each in (reader, reader.portable())))

    def capture(self, backend: Backend, bucket: int, steps: int) -> Captured:
        """The graph is kept only if it passes on every rank."""
        memory, start, fault, out_of_memory = self._used_memory(), time.perf_counter(), None, False
        try:
            with self._capturing():
                self._dispatcher.capture(backend, bucket, steps)
        except OutOfResources:
            raise
        except Exception as error:
            fault, out_of_memory = describe(error), isinstance(error, torch.OutOfMemoryError | MemoryError)
        row = Captured(bucket, None, time.perf_counter() - start, max(0, self._used_memory() - memory))
        if fault := self._judge.agreed(fault):
            row = row._replace(fault=f"capture failed: {fault}", out_of_memory=self._judge.on_any_rank(out_of_memory))
        else:
            row = self._compare(row, steps)
        if row.fault:
            self._dispatcher.drop(bucket)
        return row

    def _compare(self, row: Captured, steps: int) -> Captured:
        dispatcher, width, limit = self._dispatcher, self._dispatcher.k + 1, self._probes.max_context
        long, edge = min(LONG_CONTEXT, limit), self._dispatcher.readers[0].block_size
        # Long contexts; then fewer rows, where the first batch's are stale; then a full bucket around a block's edge.
        for contexts, first_survivors in (
            ([long // (1 + index % 5) for index in range(row.bucket)], 1),
            ([min(3 * index, limit) % edge for index in range((row.bucket + 1) // 2)], width),
            ([min(edge + 1 - index % 3, limit) for index in range(row.bucket)], 2),
        ):
            survivors = [(first_survivors - 1 + index) % width + 1 for index in range(len(contexts))]
            lengths, failure = self._fill(contexts, survivors, row.bucket), None
            try:
                found, graph_seconds = _timed(lambda: dispatcher.replay(lengths))  # noqa: B023
            except Exception as error:
                failure = describe(error)
            if failure := self._judge.agreed(failure):
                return row._replace(fault=f"replay failed: {failure}", speedup=None)
            expected, eager_seconds = _timed(lambda: dispatcher.run_eagerly(lengths, steps))  # noqa: B023
            if fault := self._judge.fault(found, expected, len(contexts)):
                return row._replace(fault=f"differs from eager: {fault}", speedup=None)
            row = row._replace(speedup=eager_seconds / graph_seconds)  # the last probe's, when both are warm
        return row

    def _fill(self, contexts: list[int], survivors: list[int], size: int) -> list[int]:
        return self._dispatcher.fill(self._probes.batch(contexts, survivors), size)


def describe(error: Exception) -> str:
    """One line. Call it while handling the error: the traceback goes to the debug log."""
    logger.debug("graph-proposer caught an error.", exc_info=True)
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def _timed(run: Callable[[], RoundOutputs]) -> tuple[RoundOutputs, float]:
    start = time.perf_counter()
    outputs = run()
    outputs.drafts.cpu()  # waits for the device
    return outputs, time.perf_counter() - start
