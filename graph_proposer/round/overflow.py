"""Notices a draft whose numbers overflow. It would otherwise show only as drafts that are never accepted."""

import logging

import torch
from torch import Tensor

from graph_proposer.round.readback import Readback

logger = logging.getLogger("vllm.graph_proposer")


class OverflowWatch:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._readback = Readback[int](1, device)
        self._has_warned = False

    def look_at(self, states: Tensor) -> None:
        """Starts a check. That takes a few launches, so it is only for steps with a prompt, which are eager anyway."""
        if not self._has_warned:
            num_finite = states.isfinite().sum(dtype=torch.int32)
            self._readback.send(num_finite.view(1), states.numel())

    def poll(self) -> None:
        for num_finite, size in self._readback.arrived():
            if num_finite[0] < size:
                self.warn()

    def warn(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if self._dtype == torch.float16:
            advice = "float16 ends at 65,504, which many heads pass. Serve with --dtype bfloat16."
        else:
            advice = "Look for NaN or infinity in its weights, or in the target's."
        logger.warning("The draft's states are not finite, so its drafts are not accepted. %s", advice)
