"""The GPU's reader: a Triton kernel that walks each request's blocks in place."""

from torch import Tensor

from graph_proposer.kernels.cuda.attention import paged_attention
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Attended, Context, Read, softmax_scale
from graph_proposer.round.attention.tail import group_heads, ungroup_heads


class TritonReader(GatherReader):
    """Writes as the portable reader does."""

    def open(self, context: Context) -> Read:
        table, lengths, first_visible = context.block_table, context.lengths, context.first_visible

        def read(query: Tensor) -> Attended:
            grouped = group_heads(query, self.keys.shape[2])
            scale = softmax_scale(query.shape[-1])
            outs, lses = paged_attention(grouped, self.keys, self.values, table, lengths, scale, first_visible)
            out, lse = (outs * lses.softmax(2)).sum(2), lses.logsumexp(2)  # over the splits
            return Attended(ungroup_heads(out, query.shape[1]), ungroup_heads(lse, query.shape[1])[..., 0])

        return read
