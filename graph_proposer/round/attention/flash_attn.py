"""The readers for layers that the 950 runs on CANN's FlashAttn. They take their lengths from the device.

So no task is updated. The operator wants a plan of its work, which another operator makes, inside the graph.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from cann_ops_transformer.ops import flash_attn, flash_attn_metadata  # type: ignore[import-not-found]
from torch import Tensor

from graph_proposer.round.attention.ascend import InPlaceReader, Write
from graph_proposer.round.attention.reader import Attended, Context, Read, softmax_scale


class Call(NamedTuple):
    """All that a plan depends on, apart from the lengths."""

    make_plan: Callable[..., Tensor]
    sizes: tuple[int, ...]  # its positional arguments, which start with the heads, the KV heads and their size
    query_len: int
    layouts: tuple[tuple[str, str], ...]  # the keywords that name the layout of the cache and of any scales


class Planner:
    """One plan serves every step of a round, and every layer that has the same context."""

    def __init__(self) -> None:
        self._lengths: Tensor | None = None  # of the context that was last planned for
        self._plans: dict[Call, Mapping[str, object]] = {}

    def keywords(self, call: Call, context: Context) -> Mapping[str, object]:
        """Returns the plan and the arguments that it was made for. The operator cannot check that they agree."""
        if context.lengths is not self._lengths:
            self._lengths = context.lengths
            self._plans = {}
        if call not in self._plans:
            # The plan's operator reads to the end of a tensor's storage, so neither of these may be a slice.
            lengths = context.lengths.clamp(min=1)
            stop = len(lengths) * call.query_len + 1
            starts = torch.arange(0, stop, call.query_len, dtype=torch.int32, device=lengths.device)
            common = {
                "cu_seqlens_q": starts,
                "seqused_kv": lengths,
                "max_seqlen_q": call.query_len,
                "max_seqlen_kv": -1,
                "mask_mode": 0,
                "win_left": -1,
                "win_right": -1,
                "layout_q": "TND",
                "layout_out": "TND",
                **dict(call.layouts),
            }
            self._plans[call] = common | {"metadata": call.make_plan(*call.sizes, **common)}
        return self._plans[call]


def by_request(out: Tensor, lse: Tensor, query: Tensor) -> Attended:
    """Takes the operator's results, [num_tokens, heads, dim] and [heads, num_tokens]."""
    num_reqs, query_len, heads, _ = query.shape
    return Attended(out.view(query.shape).to(query.dtype), lse.view(heads, num_reqs, query_len).permute(1, 2, 0))


class FlashAttnReader(InPlaceReader):
    """The call of vllm-ascend's own attention, on the same strided pair."""

    def __init__(
        self, keys: Tensor, values: Tensor, planner: Planner, write: Write | None = None, has_heads_first: bool = False
    ) -> None:
        super().__init__(keys, values, write)
        self._planner = planner
        self._layouts = (("layout_kv", "PA_BNBD" if has_heads_first else "PA_BBND"),)
        self._caches = [cache.transpose(1, 2) if has_heads_first else cache for cache in (keys, values)]

    def open(self, context: Context) -> Read:
        table = context.block_table.contiguous()

        def read(query: Tensor) -> Attended:
            _, query_len, heads, dim = query.shape
            call = Call(flash_attn_metadata, (heads, self.keys.shape[2], dim), query_len, self._layouts)
            out, lse = flash_attn(
                query.flatten(0, 1).contiguous(),
                *self._caches,
                block_table=table,
                softmax_scale=softmax_scale(dim),
                return_softmax_lse=True,
                **self._planner.keywords(call, context),
            )
            return by_request(out, lse, query)

        return read
