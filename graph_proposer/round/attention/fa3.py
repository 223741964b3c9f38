"""The reader for layers that vllm-ascend runs on FA3. It takes its lengths from the device, so no task is updated."""

from typing import NamedTuple

import torch
import torch_npu
from flash_attn_npu_3 import flash_attn_with_kvcache, get_scheduler_metadata  # type: ignore[import-not-found]
from torch import Tensor

from graph_proposer.round.attention.ascend import InPlaceReader
from graph_proposer.round.attention.reader import Attended, Context, Read


class Call(NamedTuple):
    """All that a plan depends on, but for the lengths."""

    num_reqs: int
    query_len: int
    heads: int
    kv_heads: int
    dim: int
    max_blocks: int
    block_size: int
    dtype: torch.dtype


class WorkSplit(NamedTuple):
    lengths: Tensor  # [num_reqs] int32, at least 1
    query_starts: Tensor  # [num_reqs + 1] int32
    tiling: Tensor  # bytes: how FA3 shares the work among the cores


class Planner:
    """FA3 plans on a stream of its own, which a graph cannot hold. So a graph reads plans that are redone in place.

    One planner serves every layer, and one plan every step.
    """

    def __init__(self) -> None:
        self._in_graphs: dict[Call, WorkSplit] = {}
        self._context: Context | None = None  # of the last eager round, whose plans these are:
        self._eager: dict[Call, WorkSplit] = {}

    def plan(self, call: Call, context: Context) -> WorkSplit:
        if torch_npu.npu.is_current_stream_capturing():  # which follows an eager round of the same shapes
            return self._in_graphs.setdefault(call, self._eager[call])
        if context is not self._context:
            self._context, self._eager = context, {}
        if call not in self._eager:
            lengths, tokens = context.lengths.clamp(min=1), call.num_reqs * call.query_len
            starts = torch.arange(0, tokens + 1, call.query_len, dtype=torch.int32, device=lengths.device)
            self._eager[call] = WorkSplit(lengths, starts, _tiling(call, lengths, starts))
        return self._eager[call]

    def before_replay(self, lengths: Tensor, size: int) -> None:
        for call, plan in self._in_graphs.items():
            if call.num_reqs == size:
                torch.clamp(lengths, min=1, out=plan.lengths[: len(lengths)])
                if size > len(lengths):
                    plan.lengths[len(lengths) :].fill_(1)
                plan.tiling.copy_(_tiling(call, plan.lengths, plan.query_starts))


class Fa3Reader(InPlaceReader):
    def __init__(self, keys: Tensor, values: Tensor, planner: Planner) -> None:
        super().__init__(keys, values)
        self._planner, self.before_replay = planner, planner.before_replay

    def open(self, context: Context) -> Read:
        table = context.block_table * self._pages.step  # some builds of FA3 ignore strides

        def read(query: Tensor) -> Attended:
            num_reqs, query_len, heads, dim = query.shape
            shape = heads, self.keys.shape[2], dim, table.shape[1], self.block_size
            plan = self._planner.plan(Call(num_reqs, query_len, *shape, query.dtype), context)
            out, lse, *_ = flash_attn_with_kvcache(
                query.flatten(0, 1).contiguous(),
                self._pages.keys,
                self._pages.values,
                cache_seqlens=plan.lengths,
                page_table=table,
                cu_seqlens_q=plan.query_starts,
                max_seqlen_q=query_len,
                softmax_scale=dim**-0.5,
                scheduler_metadata=plan.tiling,
                return_softmax_lse=True,
            )
            return Attended(out.view(query.shape), lse.view(heads, num_reqs, query_len).permute(1, 2, 0))

        return read


def _tiling(call: Call, lengths: Tensor, query_starts: Tensor) -> Tensor:
    tiling: Tensor = get_scheduler_metadata(
        batch_size=call.num_reqs,
        max_seqlen_q=call.query_len,
        max_seqlen_k=call.max_blocks * call.block_size,
        num_heads_q=call.heads,
        num_heads_kv=call.kv_heads,
        headdim=call.dim,
        cache_seqlens=lengths,
        qkv_dtype=call.dtype,
        cu_seqlens_q=query_starts,
        page_size=call.block_size,
    )
    return tiling
