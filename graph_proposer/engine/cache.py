"""The draft's KV cache and block table, which vLLM allocated, as the round reads them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from graph_proposer.round.attention.reader import Reader


class DraftCache:
    """`readers_of` gives the readers of one attention layer, best first, or none if its layout is unknown."""

    def __init__(
        self, speculator: Any, attentions: Sequence[Any], readers_of: Callable[[Any], Sequence[Reader]]
    ) -> None:
        self.attentions, self._memory = attentions, attentions[0].kv_cache
        self.obstacle: str | None = None  # to reading it. The other attributes are then not set
        groups = {group.kv_cache_group_id: group for groups in speculator.attn_groups for group in groups}
        if len(groups) > 1:
            self.obstacle = "draft layers in several KV cache groups"
            return
        # readers[choice][layer], best choice first. Every layer's list ends with its most portable reader. So if one
        # list is shorter, we line them up at their ends, and drop the choices that only some layers have.
        self.readers = list(zip(*(reversed(readers_of(attention)) for attention in attentions), strict=False))[::-1]
        if not self.readers:
            self.obstacle = "this KV cache layout"
            return

        ((index, self._group),) = groups.items()
        self._table: Tensor = speculator.block_tables.input_block_tables[index]
        # Beside a hybrid target the scheduler's blocks are large, and a backend may view each as several smaller ones.
        viewed, scheduled = self.readers[0][0].block_size, speculator.block_tables.block_sizes[index]
        self._is_split = viewed != scheduled
        self.max_blocks: int = self._table.shape[1] * scheduled // viewed
        # With a stride, other layers' pages lie between scheduled blocks, and vLLM's slots would not fit the view.
        if self._is_split and (viewed != self._group.kernel_block_size or self._group.kernel_block_stride):
            self.obstacle = "this KV cache layout"

    @property
    def reader_names(self) -> list[str]:
        return ["gathering" if first.portable() is first else type(first).__name__ for first, *_ in self.readers]

    def block_table(self, num_reqs: int) -> Tensor:
        """[num_reqs, max_blocks], in the blocks that the cache is viewed in."""
        table: Tensor = self._table[:num_reqs]
        return self._group.map_to_kernel_block_table(table) if self._is_split else table

    def has_moved(self) -> bool:
        return not _lies_within(self.attentions[0].kv_cache, self._memory)


def _lies_within(cache: Any, known: Any) -> bool:
    """Each is a tensor or a pair. On CUDA, vLLM binds a new view of the same memory once it has sized the cache."""
    if cache is known:
        return True
    if not isinstance(cache, Tensor):
        return all(map(_lies_within, cache, known))
    new, old = ((each.data_ptr(), each.shape[1:], each.stride()) for each in (cache, known))
    return new == old and len(cache) <= len(known)
