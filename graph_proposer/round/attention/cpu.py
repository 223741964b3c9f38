"""The CPU's reader: C++ kernels that walk each request's blocks in place."""

from torch import Tensor

from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import Attended, Context, Read, softmax_scale
from graph_proposer.round.attention.tail import group_heads, ungroup_heads


class CpuReader(GatherReader):
    """A value's elements must be adjacent. Keys are read fastest if their positions are."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self._pages = keys, values  # as the kernels take them

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        cpu_kernels().write_cache(*self._pages, key, value, slots)

    def open(self, context: Context) -> Read:
        kernel = cpu_kernels().paged_attention
        table, lengths, first_visible = context.block_table, context.lengths, context.first_visible

        def read(query: Tensor) -> Attended:
            grouped = group_heads(query.float(), self.keys.shape[2])
            scale = softmax_scale(query.shape[-1])
            out, lse = kernel(grouped, *self._pages, table, lengths, scale, first_visible)
            return Attended(ungroup_heads(out, query.shape[1]), ungroup_heads(lse, query.shape[1])[..., 0])

        return read
