"""Warnings about a server that works, but that is slower than it could be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger

from graph_proposer.serving.buckets import draft_schedule

logger = init_logger("vllm.graph_proposer")

LIKELY_CAUSES = (
    "Likely causes: a head that was trained for another target, revision or auxiliary layers (`graph-proposer check` "
    "finds some); prompts without the chat template, in another language, or longer than the head was trained on; a "
    "high temperature."
)
BREAK_EVEN = 1.1  # tokens a round. Drafting and verifying take at least about a tenth of a step
EVERY, SAMPLES = 8, 200  # so a verdict takes 1,600 rounds, which few single answers fill


def advise_on_buckets(vllm_config: Any, buckets: Sequence[int]) -> None:
    largest = max_num_seqs = vllm_config.scheduler_config.max_num_seqs
    if schedule := draft_schedule(vllm_config):
        largest = max((size for size, k in enumerate(schedule) if k), default=0)
    if buckets and max(buckets) < largest:
        # vLLM drops a k by batch size for an MoE target under data parallelism.
        keeps_a_schedule = vllm_config.parallel_config.data_parallel_size == 1 or not vllm_config.model_config.is_moe
        other_cure = ", or give such batches no drafts in num_speculative_tokens_per_batch_size"
        logger.warning(
            "graph-proposer's largest bucket is %d, and --max-num-seqs is %d, so a larger batch drafts with no graph. "
            "Add %d to speculator_options.buckets%s.",
            max(buckets),
            max_num_seqs,
            largest,
            other_cure if keeps_a_schedule else "",
        )


class AcceptanceWatch:
    """Warns once. vLLM's own counts are in another process, and off with --disable-log-stats, so it takes samples."""

    def __init__(self, max_num_reqs: int, device: torch.device) -> None:
        # The device copies a round's counts here when it gets to it. By the next sample the host has long had that
        # round's tokens, so nobody waits.
        self._sampled = torch.zeros(max_num_reqs, dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu")
        self._arrived = self._sampled.numpy()
        self._rows = np.empty(0, dtype=np.intp)  # of the last sample, those that had drafts
        self._is_on = get_tensor_model_parallel_rank() == 0  # every rank sees the same counts
        self._rounds = self._tokens = self._drafts = 0

    def look_at(self, num_drafts: NDArray[np.int32] | None, num_sampled: Tensor) -> None:
        """Both are [num_reqs]: the drafts that a step verified, if any, and the tokens that it gave."""
        if not self._is_on or num_drafts is None:
            return
        self._rounds += 1
        if self._rounds % EVERY:
            return
        self._tokens += int(self._arrived[self._rows].sum())
        self._drafts += len(self._rows)
        self._rows = np.flatnonzero(num_drafts[: len(num_sampled)])
        self._sampled[: len(num_sampled)].copy_(num_sampled, non_blocking=True)
        if self._rounds % (EVERY * SAMPLES) == 0:
            self._judge()

    def _judge(self) -> None:
        if self._tokens < BREAK_EVEN * self._drafts:
            self._is_on = False
            logger.warning(
                "Speculation cannot pay at this acceptance: the last %d rounds gave a request %.2f tokens each. %s "
                "`graph-proposer tune` measures it on your prompts.",
                *(EVERY * SAMPLES, self._tokens / self._drafts, LIKELY_CAUSES),
            )
        self._tokens = self._drafts = 0
