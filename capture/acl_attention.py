"""Intercepts Ascend's attention operator. It takes its lengths as host values, which a graph would freeze."""

from collections.abc import Callable, Mapping

import torch
import torch_npu  # noqa: F401  # registers torch.ops.npu
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graph_proposer.capture.backend import HostLengths

ATTENTION = torch.ops.npu.npu_fused_infer_attention_score
LENGTHS = "actual_seq_lengths_kv"

Options = Mapping[str, object]  # the keyword arguments of one call, without the lengths
# Stands in for one call. It takes (query, key, value) and the options, and returns the output and its log-sum-exp.
Substitute = Callable[[tuple[Tensor, ...], Options], tuple[Tensor, Tensor]]


def attention_lengths(host_lengths: HostLengths) -> list[int]:
    """Returns the lengths to give the operator. Its result for an empty row is undefined, so each is at least 1."""
    return [length or 1 for length in host_lengths]


def empty_results(query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uninitialized tensors for a call's output and its log-sum-exp."""
    # [tokens, heads, 1] in TND, and [rows, heads, query_len, 1] in BSND.
    lse_shape = (len(query), query.shape[-2], *query.shape[1:-2], 1)
    return torch.empty_like(query), query.new_empty(lse_shape, dtype=torch.float32)


class SubstituteAttention(TorchFunctionMode):
    """Hands every attention call to `substitute`. No call can escape, so none can keep the lengths of capture."""

    def __init__(self, host_lengths: HostLengths, substitute: Substitute) -> None:
        super().__init__()
        self._lengths = attention_lengths(host_lengths)
        self._substitute = substitute

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Tensor, ...] = (), kwargs: Options | None = None
    ) -> object:
        if func is not ATTENTION and func is not ATTENTION.default:
            return func(*args, **(kwargs or {}))
        options = dict(kwargs or {})
        if (lengths := options.pop(LENGTHS, None)) != self._lengths:
            raise ValueError(
                f"Attention was given the lengths {lengths}, but a replay can only give it the host's, {self._lengths}."
            )
        return self._substitute(args, options)
