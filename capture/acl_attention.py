"""Intercepts Ascend's attention operator. It takes its lengths as host values, which a graph would freeze."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import torch
import torch_npu  # noqa: F401  # registers torch.ops.npu
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graph_proposer.capture.backend import HostLengths

ATTENTION = torch.ops.npu.npu_fused_infer_attention_score
LENGTHS = "actual_seq_lengths_kv"

Options = Mapping[str, object]  # the keyword arguments of one call, without the lengths
Cut = Callable[[HostLengths], HostLengths]  # gives the lengths of the parts of the contexts that a call reads
# Stands in for one call. It takes (query, key, value), the options and the call's cut, if it has one. It returns the
# output and its log-sum-exp.
Substitute = Callable[[tuple[Tensor, ...], Options, Cut | None], tuple[Tensor, Tensor]]


@runtime_checkable
class HasCut(Protocol):
    """A list of lengths that carries the function that made it of the host's, so that a replay can make it again."""

    cut: Cut


def attention_lengths(host_lengths: HostLengths, cut: Cut | None = None) -> list[int]:
    """Returns the lengths to give the operator. Its result for an empty row is undefined, so each is at least 1."""
    return [length or 1 for length in (cut(host_lengths) if cut else host_lengths)]


def empty_results(query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uninitialized tensors for a call's output and its log-sum-exp."""
    # [tokens, heads, 1] in TND, and [rows, heads, query_len, 1] in BSND.
    lse_shape = (len(query), query.shape[-2], *query.shape[1:-2], 1)
    return torch.empty_like(query), query.new_empty(lse_shape, dtype=torch.float32)


class SubstituteAttention(TorchFunctionMode):
    """Hands every attention call to `substitute`. No call can escape, so none can keep the lengths of capture."""

    def __init__(self, host_lengths: HostLengths, substitute: Substitute) -> None:
        super().__init__()
        self._host_lengths = host_lengths
        self._substitute = substitute

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple[Tensor, ...] = (), kwargs: Options | None = None
    ) -> object:
        if func is not ATTENTION and func is not ATTENTION.default:
            return func(*args, **(kwargs or {}))
        options = dict(kwargs or {})
        lengths = options.pop(LENGTHS, None)
        cut = lengths.cut if isinstance(lengths, HasCut) else None
        if lengths != (expected := attention_lengths(self._host_lengths, cut)):
            raise ValueError(
                f"Attention was given the lengths {lengths}, but a replay can only give it the host's, {expected}."
            )
        return self._substitute(args, options, cut)
