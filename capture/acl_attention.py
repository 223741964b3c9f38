"""Ascend's attention operator takes its lengths as host values, which a graph would freeze. This finds its calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu  # noqa: F401  # registers torch.ops.npu
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graph_proposer.capture.backend import HostLengths

ATTENTION = torch.ops.npu.npu_fused_infer_attention_score
LENGTHS = "actual_seq_lengths_kv"

# Stands in for one call: (query, key, value), the other arguments but the lengths -> (out, lse).
Substitute = Callable[[tuple[Tensor, ...], dict[str, Any]], tuple[Tensor, Tensor]]


def attention_lengths(host_lengths: HostLengths) -> list[int]:
    """The operator's result for an empty row is undefined, so such a row reads one position."""
    return [length or 1 for length in host_lengths]


def empty_results(query: Tensor) -> tuple[Tensor, Tensor]:
    """Room for a call's output and its log-sum-exp."""
    # [tokens, heads, 1] in TND, and [rows, heads, query_len, 1] in BSND.
    lse_shape = len(query), query.shape[-2], *query.shape[1:-2], 1
    return torch.empty_like(query), query.new_empty(lse_shape, dtype=torch.float32)


class SubstituteAttention(TorchFunctionMode):
    """Hands every attention call to `substitute`. No call can escape, so none can keep the lengths of capture."""

    def __init__(self, host_lengths: HostLengths, substitute: Substitute) -> None:
        super().__init__()
        self._lengths, self._substitute = attention_lengths(host_lengths), substitute

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not ATTENTION and func is not ATTENTION.default:
            return func(*args, **(kwargs or {}))
        options = dict(kwargs)
        if (lengths := options.pop(LENGTHS, None)) != self._lengths:
            raise ValueError(
                f"Attention was given the lengths {lengths}, but a replay can only give it the host's, {self._lengths}."
            )
        return self._substitute(args, options)
