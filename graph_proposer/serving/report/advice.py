"""Warnings about a server that works, but that is slower than it could be."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graph_proposer.round.readback import Readback
from graph_proposer.serving.settings import Settings

logger = logging.getLogger("vllm.graph_proposer")

LIKELY_CAUSES = (
    "Likely causes: a head that was trained for another target, revision or auxiliary layers (`graph-proposer check` "
    "finds some); prompts without the chat template, in another language, or longer than the head was trained on; a "
    "high temperature."
)
BREAK_EVEN = 1.1  # tokens a round. Drafting and verifying take at least about a tenth of a step
EVERY = 8  # one round in so many is a sample
SAMPLES = 200  # for a verdict. That takes 1,600 rounds, which few single answers fill


def advise_on_buckets(settings: Settings, our_buckets: Sequence[int], stock_buckets: Sequence[int]) -> None:
    largest_batch = max((size for size, num_drafts in enumerate(settings.schedule) if num_drafts), default=0)
    if not our_buckets or max([*our_buckets, *stock_buckets]) >= largest_batch:
        return
    other_cure = ", or give such batches no drafts in num_speculative_tokens_per_batch_size"
    logger.warning(
        "graph-proposer's largest bucket is %d, and --max-num-seqs is %d, so a larger batch drafts with no graph. "
        "Add %d to speculator_options.buckets%s.",
        max(our_buckets),
        settings.max_num_reqs,
        largest_batch,
        other_cure if settings.can_schedule else "",
    )


def advise_on_enforce_eager(settings: Settings) -> None:
    if settings.can_drop_enforce_eager:
        logger.info(
            "enforce_eager is set on the draft alone. You can drop it from --speculative-config: graph-proposer then "
            "proves the draft's graphs against its eager pass, and retires them if they draft worse."
        )


class AcceptanceWatch:
    """Warns once if too few drafts are accepted.

    It takes its own samples, because vLLM's counts are in another process, and are off with --disable-log-stats.
    """

    def __init__(self, max_num_reqs: int, device: torch.device) -> None:
        self._readback = Readback[NDArray[np.bool_]](max_num_reqs, device)
        self._has_warned = False
        self._rounds = 0
        self._verified = 0  # the requests in the samples so far
        self._tokens = 0  # and what they got

    def observe(self, verified_drafts: NDArray[np.bool_], num_sampled: Tensor) -> None:
        if self._has_warned or not verified_drafts.any():
            return
        self._rounds += 1
        if self._rounds % EVERY:
            return
        self._readback.send(num_sampled, verified_drafts)
        for tokens, verified in self._readback.arrived():
            self._tokens += int(tokens[verified].sum())
            self._verified += int(verified.sum())
        if self._rounds % (EVERY * SAMPLES) == 0:
            self._judge()

    def _judge(self) -> None:
        if self._tokens < BREAK_EVEN * self._verified:
            self._has_warned = True
            logger.warning(
                "Speculation cannot pay at this acceptance: the last %d rounds gave a request %.2f tokens each. %s "
                "`graph-proposer tune` measures it on your prompts.",
                EVERY * SAMPLES,
                self._tokens / self._verified,
                LIKELY_CAUSES,
            )
        self._tokens = self._verified = 0
