"""The draft's KV cache and block table, which vLLM allocated, as the round reads them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from graph_proposer.engine.platforms.default import VllmPlatform
from graph_proposer.engine.step import arguments_of
from graph_proposer.reasons import HandOver
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch, Paging
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import DraftCache


class _Group:
    """One of vLLM's KV cache groups. It has a block table of its own, in the scheduler's blocks."""

    def __init__(self, block_tables: Any, attention_group: Any, block_size: int) -> None:
        self._attention_group = attention_group
        self._table: Tensor = block_tables.input_block_tables[attention_group.kv_cache_group_id]
        self._scheduler_block_size: int = block_tables.block_sizes[attention_group.kv_cache_group_id]
        self._block_size = block_size  # of the readers
        self.max_blocks = self._table.shape[1] * self._scheduler_block_size // block_size

    @property
    def is_readable(self) -> bool:
        """Beside a hybrid target the scheduler's blocks are large, and a backend may view each as several smaller ones.

        With a stride, other layers' pages lie between the scheduler's blocks, and vLLM's slots would not fit that view.
        """
        group = self._attention_group
        fits_split = self._block_size == group.kernel_block_size and not group.kernel_block_stride
        return self._block_size == self._scheduler_block_size or fits_split

    def block_table(self, num_reqs: int) -> Tensor:
        table = self._table[:num_reqs]
        if self._block_size != self._scheduler_block_size:
            table = self._attention_group.map_to_kernel_block_table(table)
        return table

    def slots(self, slot_mappings: Mapping[str, Tensor], num_tokens: int, *, may_be_null: bool) -> Tensor:
        slots = slot_mappings[self._attention_group.layer_names[0]][:num_tokens]
        return slots.masked_fill(slots < self._scheduler_block_size, -1) if may_be_null else slots


def open_cache(speculator: Any, platform: VllmPlatform, attentions: Sequence[Any]) -> "VllmCache | HandOver":
    # Every layer's list ends with its most portable reader. So if one list is shorter, the lists are lined up at their
    # ends, and the choices that only some layers have are dropped.
    worst_first = zip(*(reversed(platform.readers(attention)) for attention in attentions), strict=False)
    readers = list(worst_first)[::-1]
    if not readers or len({reader.block_size for reader in readers[0]}) > 1:
        return HandOver.CACHE_LAYOUT

    by_name = {name: group for groups in speculator.attn_groups for group in groups for name in group.layer_names}
    of_layers = [by_name[attention.layer_name] for attention in attentions]
    by_id = {group.kv_cache_group_id: group for group in of_layers}  # the first layer's comes first
    groups = [_Group(speculator.block_tables, group, readers[0][0].block_size) for group in by_id.values()]
    if not all(group.is_readable for group in groups):
        return HandOver.CACHE_LAYOUT
    cache_groups = [list(by_id).index(group.kv_cache_group_id) for group in of_layers]
    return VllmCache(groups, cache_groups, platform, attentions, readers)


class VllmCache(DraftCache):
    def __init__(
        self,
        groups: Sequence[_Group],
        cache_groups: Sequence[int],
        platform: VllmPlatform,
        attentions: Sequence[Any],
        readers: Sequence[Sequence[Reader]],
    ) -> None:
        self._groups = groups
        self._platform = platform
        self._attentions = attentions
        self._memory = attentions[0].kv_cache
        self._has_sliding_layers = any(attention.sliding_window for attention in attentions)
        self.readers = readers
        self.cache_groups = cache_groups
        self.max_blocks = min(group.max_blocks for group in groups)  # each covers the longest context

    def batch(self, step: TargetStep, *, with_states: bool) -> Batch:
        arguments = arguments_of(step)
        inputs = arguments["input_batch"]
        num_reqs, num_tokens = inputs.num_reqs, inputs.num_tokens
        # These two tensors are indexed by request slot. An unfinished prefill has sampled nothing.
        next_tokens = arguments["last_sampled"].view(-1)[inputs.idx_mapping]
        if inputs.has_prefill:
            next_in_prompt = arguments["next_prefill_tokens"][0, inputs.idx_mapping]
            next_tokens = torch.where(arguments["num_sampled"] > 0, next_tokens, next_in_prompt)
        states = arguments["aux_hidden_states"] or [arguments["last_hidden_states"]]
        # A block draft's sliding layers get blocks only for the end of a prompt's chunk. The rest has the null block.
        may_be_null = inputs.has_prefill and self._has_sliding_layers
        first, *others = (
            Paging(
                group.slots(arguments["slot_mappings"], num_tokens, may_be_null=may_be_null),
                group.block_table(num_reqs)[:, : self.max_blocks],
            )
            for group in self._groups
        )
        return Batch(
            states=[part[:num_tokens] for part in states] if with_states else [],
            token_ids=inputs.input_ids[:num_tokens],
            positions=inputs.positions[:num_tokens],
            slots=first.slots,
            query_starts=inputs.query_start_loc[:num_reqs],
            query_ends=inputs.query_start_loc[1 : num_reqs + 1],
            seq_lens=inputs.seq_lens[:num_reqs],
            num_rejected=arguments["num_rejected"],
            next_tokens=next_tokens,
            block_table=first.block_table,
            progress=Progress(
                query_lens=inputs.num_scheduled_tokens,
                context_lens=self._platform.host_context_lens(inputs),
                prompt_lens=inputs.prefill_len_np,
                all_decode=inputs.decode_graph_eligible,
            ),
            other_groups=others,
        )

    def connector_hooks(self, step: TargetStep) -> AbstractContextManager[None]:
        return self._platform.connector_hooks(self._attentions, arguments_of(step)["attn_metadata"])

    def has_moved(self) -> bool:
        return not _lies_within(self._attentions[0].kv_cache, self._memory)


def _lies_within(cache: Any, known: Any) -> bool:
    """Each is a tensor or a pair. On CUDA, vLLM binds a new view of the same memory once it has sized the cache."""
    if cache is known:
        return True
    if not isinstance(cache, Tensor):
        return all(map(_lies_within, cache, known))
    new, old = ((each.data_ptr(), each.shape[1:], each.stride()) for each in (cache, known))
    return new == old and len(cache) <= len(known)
