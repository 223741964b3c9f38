"""The proposer: `dummy_run` captures, `propose` drafts. It needs torch, and no vLLM."""

import logging
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor
from tqdm import tqdm

from capture.backend import Backend, OutOfResources
from capture.buckets import fit_buckets
from graph_proposer.attention.reader import Reader
from graph_proposer.batch import Batch
from graph_proposer.dispatcher import Dispatcher, Fallback
from graph_proposer.draft.eagle3 import Eagle3

logger = logging.getLogger("vllm.graph_proposer")  # under vLLM's logger, so that a server prints it


class Counts:
    """What the proposer has done. A prefill that is ingested eagerly and then replays counts in both."""

    def __init__(self) -> None:
        self.replays: Counter[int] = Counter()
        self.fallbacks: Counter[Fallback] = Counter()

    def replay(self, bucket: int) -> None:
        self.replays[bucket] += 1

    def fallback(self, reason: Fallback) -> None:
        self.fallbacks[reason] += 1


class GraphProposer:
    """Drafts eagerly until `dummy_run` has captured graphs."""

    @torch.inference_mode()
    def __init__(
        self,
        head: Eagle3,
        reader: Reader,
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None = None,
        counts: Counts | None = None,
    ) -> None:
        self.dispatcher = Dispatcher(head, reader, k, max_num_reqs, max_blocks, window)
        self.counts = counts or Counts()
        self._max_num_reqs = max_num_reqs

    @torch.inference_mode()
    def dummy_run(self, backend: Backend, buckets: Iterable[int], *, show_progress: bool = True) -> None:
        """Capture one graph a bucket. Nothing compiles or captures after this, and the cache is left as it was.

        If the device runs out of room, the graphs captured so far stay, and the other buckets are dropped.
        """
        # Largest first, so that the smaller graphs fit in the memory pool that it leaves, and any batch has one.
        largest_first = fit_buckets(buckets, self._max_num_reqs)[::-1]
        for bucket in tqdm(largest_first, desc="Capturing draft graphs", unit="bucket", disable=not show_progress):
            try:
                self.dispatcher.capture(backend, bucket)
            except OutOfResources as error:
                logger.warning(
                    "graph-proposer dropped buckets %s and keeps %s: %s. A batch pads to the next bucket that is left, "
                    "or drafts eagerly. Set speculator_options.buckets to choose fewer.",
                    *(sorted(largest_first[largest_first.index(bucket) :]), self.dispatcher.buckets, error),
                )
                break

    @torch.inference_mode()
    def propose(self, batch: Batch, *, wants_drafts: bool = True) -> Tensor:
        """Bring the draft's cache up to date and return [num_reqs, k] tokens, or -1s if no drafts are wanted.

        The next call may overwrite the result.
        """
        plan = self.dispatcher.plan(batch.progress, wants_drafts)
        if plan.bucket is not None:
            self.counts.replay(plan.bucket)
        if plan.fallback is not None:
            self.counts.fallback(plan.fallback)
        return self.dispatcher.run(batch, plan)
