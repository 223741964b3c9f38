"""Notices a draft whose numbers overflow. It would otherwise show only as drafts that are never accepted."""

import logging
from functools import cached_property

import torch
from torch import Tensor

logger = logging.getLogger("vllm.graph_proposer")


class OverflowWatch:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # The device writes here when it gets to it, and the host reads whatever has arrived. So nobody waits.
        self._is_finite = torch.ones(1, dtype=torch.bool, device="cpu", pin_memory=device.type != "cpu")
        self._dtype, self._arrived, self._has_warned = dtype, self._is_finite.numpy(), False

    @cached_property
    def advice(self) -> str:
        if self._dtype == torch.float16:
            return "float16 ends at 65,504, which many heads pass. Serve with --dtype bfloat16."
        return "Look for NaN or infinity in its weights, or in the target's."

    def look_at(self, states: Tensor) -> None:
        """It takes a few launches, so call it for steps with a prompt, which are eager anyway."""
        self.poll()
        if not self._has_warned:
            self._is_finite.copy_(states.isfinite().all(), non_blocking=True)

    def poll(self) -> None:
        if not self._arrived[0]:
            self.warn()

    def warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The draft's states are not finite, so its drafts are not accepted. %s", self.advice)
