"""The proposer: `dummy_run` captures, `propose` drafts. It needs torch, and no vLLM."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from graph_proposer.attention.reader import Reader
from graph_proposer.batch import Batch
from graph_proposer.capture.backend import Backend, OutOfResources
from graph_proposer.capture.buckets import fit_buckets
from graph_proposer.counts import Counts as Counts
from graph_proposer.dispatcher import Dispatcher, Prefill
from graph_proposer.draft.head import Head
from graph_proposer.draft.weights import HeadWeights
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.graphs import Captured, GraphCheck

logger = logging.getLogger("vllm.graph_proposer")  # under vLLM's logger, so that a server prints it


class GraphProposer:
    """Drafts eagerly until `dummy_run` has captured graphs.

    `reader` is one a layer. `schedule` gives the number of drafts that each batch size wants, if that is not always k.
    """

    @torch.inference_mode()
    def __init__(
        self,
        head: Head[HeadWeights],
        reader: Reader | Sequence[Reader],
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None = None,
        counts: Counts | None = None,
        schedule: Sequence[int] | None = None,
    ) -> None:
        self.dispatcher = Dispatcher(head, reader, k, max_num_reqs, max_blocks, window)
        self.counts = counts or Counts()
        self.audit: Audit | None = None
        self._max_num_reqs, self._schedule = max_num_reqs, schedule or [k] * (max_num_reqs + 1)

    @torch.inference_mode()
    def dummy_run(
        self, backend: Backend, buckets: Iterable[int], *, show_progress: bool = True, check: GraphCheck | None = None
    ) -> list[Captured]:
        """Capture one graph a bucket. Nothing compiles or captures after this, and the cache is left as it was.

        If the device runs out of room, the graphs captured so far stay, and the other buckets are dropped. With a
        `check`, a bucket that fails is dropped too, and the result says why.
        """
        sizes, rows = fit_buckets(buckets, self._max_num_reqs), list[Captured]()
        steps = {
            size: max(self._schedule[below + 1 : size + 1]) for below, size in zip([0, *sizes], sizes, strict=False)
        }
        # Largest first, so that the smaller graphs fit in the memory pool that it leaves, and any batch has one.
        largest_first = [size for size in reversed(sizes) if steps[size]]
        for bucket in tqdm(largest_first, desc="Capturing draft graphs", unit="bucket", disable=not show_progress):
            self.counts.capture()
            try:
                if check is None:
                    self.dispatcher.capture(backend, bucket, steps[bucket])
                    rows.append(Captured(bucket))
                else:
                    rows.append(check.capture(backend, bucket, steps[bucket]))
            except OutOfResources as error:
                dropped = largest_first[len(rows) :]
                logger.warning(
                    "graph-proposer dropped buckets %s and keeps %s: %s. A batch pads to the next bucket that is left, "
                    "or drafts eagerly. Set speculator_options.buckets to choose fewer.",
                    *(sorted(dropped), self.dispatcher.buckets, error),
                )
                rows += [Captured(size, f"capture failed: {error}", out_of_memory=True) for size in dropped]
                break
        return rows[::-1]

    @torch.inference_mode()
    def propose(
        self, batch: Batch, *, wants_drafts: bool = True, num_drafts: int | None = None, prefill: Prefill | None = None
    ) -> Tensor:
        """Bring the draft's cache up to date and return [num_reqs, k] tokens, or -1s if no drafts are wanted.

        Only the first `num_drafts` columns count. The next call may overwrite the result.
        """
        plan, review = self.dispatcher.plan(batch.progress, wants_drafts and num_drafts != 0, num_drafts), None
        if plan.bucket is not None:
            num_reqs = len(batch.progress.query_lens)
            self.counts.replay(plan.bucket)
            if plan.bucket > num_reqs:
                self.counts.padding(plan.bucket, plan.bucket - num_reqs)
            review = self.audit.review_if_due(plan.bucket, num_reqs) if self.audit else None
        if plan.fallback is not None:
            self.counts.fallback(plan.fallback)
        return self.dispatcher.run(batch, plan, prefill, review)
