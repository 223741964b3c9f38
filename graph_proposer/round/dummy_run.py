"""Captures a graph for each bucket, at start-up."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from graph_proposer.capture.backend import Backend, OutOfResources
from graph_proposer.capture.buckets import fit_buckets
from graph_proposer.round.dispatcher import Dispatcher

logger = logging.getLogger("vllm.graph_proposer")  # under vLLM's logger, so that a server prints it


class Captured(NamedTuple):
    """A row of the start-up table."""

    bucket: int
    fault: str | None = None  # why the graph was dropped
    seconds: float = 0.0
    memory_bytes: int = 0
    speedup: float | None = None  # over eager. It is only shown, since ranks would measure different times
    out_of_memory: bool = False


@torch.inference_mode()
def dummy_run(
    dispatcher: Dispatcher,
    backend: Backend,
    buckets: Iterable[int],
    *,
    schedule: Sequence[int] | None = None,
    capture: Callable[[Backend, int, int], Captured] | None = None,
    show_progress: bool = True,
) -> list[Captured]:
    """Returns a row for each bucket. Nothing compiles or captures after this, and the cache is left as it was.

    `schedule` gives the number of drafts that each batch size wants, if that varies. If the device runs out
    of room, the graphs captured so far stay, and the other buckets are dropped. `capture` replaces the dispatcher's
    own method, so that the self-check can compare each graph with eager before the next is captured.
    """
    sizes = fit_buckets(buckets, dispatcher.round.max_num_reqs)
    # A bucket's graph makes as many drafts as any batch size that pads to it wants.
    steps = {
        size: max(schedule[below + 1 : size + 1]) if schedule else dispatcher.round.head_steps
        for below, size in zip([0, *sizes], sizes, strict=False)
    }
    # The largest is first, so that the smaller graphs fit in its memory pool, and so that every batch has a graph.
    largest_first = [size for size in reversed(sizes) if steps[size]]
    rows: list[Captured] = []
    for bucket in tqdm(largest_first, desc="Capturing draft graphs", unit="bucket", disable=not show_progress):
        dispatcher.counts.capture()
        try:
            if capture is None:
                dispatcher.capture(backend, bucket, steps[bucket])
                rows.append(Captured(bucket))
            else:
                rows.append(capture(backend, bucket, steps[bucket]))
        except OutOfResources as error:
            dropped = largest_first[len(rows) :]
            logger.warning(
                "graph-proposer dropped buckets %s and keeps %s: %s. A batch pads to the next bucket that is left, "
                "or drafts eagerly. Set speculator_options.buckets to choose fewer.",
                sorted(dropped),
                dispatcher.buckets,
                error,
            )
            rows += [Captured(size, f"capture failed: {error}", out_of_memory=True) for size in dropped]
            break
    return rows[::-1]
