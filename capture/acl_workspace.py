"""The scratch memory of Ascend's attention in ACL graphs. It takes hundreds of MiB, so all graphs share one."""

from collections.abc import Callable

import torch
import torch_npu
from torch import Tensor

from graph_proposer.capture.acl_attention import (
    LENGTHS,
    Cut,
    Options,
    SubstituteAttention,
    attention_lengths,
    empty_results,
)
from graph_proposer.capture.backend import HostLengths


class Workspace:
    """Tasks run one at a time, so the largest workspace that any of them needs serves them all."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None  # [bytes] uint8
        self.asking_bytes = 0  # the most that torch_npu has allocated, for a moment, to tell us a size

    def fit(self, tensors: tuple[Tensor, ...], options: Options, host_lengths: HostLengths) -> None:
        """Makes room for this attention call at any lengths. Call it outside a capture, whose pool frees nothing."""
        answer = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            *tensors, **options, **{LENGTHS: attention_lengths(host_lengths)}
        )
        self.asking_bytes = max(self.asking_bytes, answer.nbytes)
        # The answer has one element of the query's dtype for each byte that CANN needs, so it is twice too large.
        if self.tensor is None or len(self.tensor) < answer.numel():
            self.tensor = torch.empty(answer.numel(), dtype=torch.uint8, device=answer.device)

    def reserve(self, work: Callable[[], object], host_lengths: HostLengths) -> None:
        """Makes room for the attention calls that `work` makes. They do not run, and their results are undefined."""

        def fit_only(tensors: tuple[Tensor, ...], options: Options, cut: Cut | None) -> tuple[Tensor, Tensor]:
            self.fit(tensors, options, host_lengths)
            return empty_results(tensors[0])

        with SubstituteAttention(host_lengths, fit_only):
            work()
