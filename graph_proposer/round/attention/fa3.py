"""The reader for layers that vllm-ascend runs on FA3. It takes its lengths from the device, so no task is updated."""

from typing import NamedTuple

import torch
import torch_npu
from flash_attn_npu_3 import flash_attn_with_kvcache, get_scheduler_metadata  # type: ignore[import-not-found]
from torch import Tensor

from graph_proposer.round.attention.ascend import InPlaceReader
from graph_proposer.round.attention.reader import Attended, Context, Read, softmax_scale


class Call(NamedTuple):
    """All that the split of an attention call's work depends on, apart from the lengths."""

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


class WorkSplitter:
    """Asks FA3 how it will split its work. One serves all layers with the same window, in every step.

    FA3 works that out on a stream of its own, which a graph cannot hold. So a graph's splits are updated in place.
    """

    def __init__(self) -> None:
        self._in_graphs: dict[Call, WorkSplit] = {}
        # The lengths of the last eager round, and that round's splits.
        self._lengths: Tensor | None = None
        self._eager: dict[Call, WorkSplit] = {}

    def split(self, call: Call, context: Context) -> WorkSplit:
        if torch_npu.npu.is_current_stream_capturing():  # a capture follows an eager round of the same shapes
            return self._in_graphs.setdefault(call, self._eager[call])
        if context.lengths is not self._lengths:
            self._lengths = context.lengths
            self._eager = {}
        if call not in self._eager:
            lengths = context.lengths.clamp(min=1)
            tokens = call.num_reqs * call.query_len
            starts = torch.arange(0, tokens + 1, call.query_len, dtype=torch.int32, device=lengths.device)
            self._eager[call] = WorkSplit(lengths, starts, _tiling(call, lengths, starts))
        return self._eager[call]

    def before_replay(self, lengths: Tensor, size: int) -> None:
        for call, split in self._in_graphs.items():
            if call.num_reqs == size:
                torch.clamp(lengths, min=1, out=split.lengths[: len(lengths)])
                if size > len(lengths):
                    split.lengths[len(lengths) :].fill_(1)
                split.tiling.copy_(_tiling(call, split.lengths, split.query_starts))


class Fa3Reader(InPlaceReader):
    def __init__(self, keys: Tensor, values: Tensor, splitter: WorkSplitter) -> None:
        super().__init__(keys, values)
        self._splitter = splitter
        self.before_replay = splitter.before_replay

    def open(self, context: Context) -> Read:
        table = context.block_table * self._pages.per_block  # some builds of FA3 ignore strides

        def read(query: Tensor) -> Attended:
            num_reqs, query_len, heads, dim = query.shape
            kv_heads = self.keys.shape[2]
            call = Call(num_reqs, query_len, heads, kv_heads, dim, table.shape[1], self.block_size, query.dtype)
            split = self._splitter.split(call, context)
            out, lse, *_ = flash_attn_with_kvcache(
                query.flatten(0, 1).contiguous(),
                self._pages.keys,
                self._pages.values,
                cache_seqlens=split.lengths,
                page_table=table,
                cu_seqlens_q=split.query_starts,
                max_seqlen_q=query_len,
                softmax_scale=softmax_scale(dim),
                scheduler_metadata=split.tiling,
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
