"""The draft's KV cache and block table, which vLLM allocated, as the round reads them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from graph_proposer.engine.platforms.default import VllmPlatform
from graph_proposer.engine.step import arguments_of
from graph_proposer.reasons import HandOver
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.batch import Batch
from graph_proposer.serving.step import TargetStep
from graph_proposer.serving.stock import DraftCache


def open_cache(speculator: Any, platform: VllmPlatform, attentions: Sequence[Any]) -> "VllmCache | HandOver":
    groups = {group.kv_cache_group_id: group for groups in speculator.attn_groups for group in groups}
    if len(groups) > 1:
        return HandOver.CACHE_GROUPS
    # Every layer's list ends with its most portable reader. So if one list is shorter, the lists are lined up at their
    # ends, and the choices that only some layers have are dropped.
    worst_first = zip(*(reversed(platform.readers(attention)) for attention in attentions), strict=False)
    readers = list(worst_first)[::-1]
    if not readers:
        return HandOver.CACHE_LAYOUT

    # Beside a hybrid target the scheduler's blocks are large, and a backend may view each as several smaller ones.
    # With a stride, other layers' pages lie between the scheduler's blocks, and vLLM's slots would not fit that view.
    (group,) = groups.values()
    block_size = readers[0][0].block_size
    is_split = block_size != speculator.block_tables.block_sizes[group.kv_cache_group_id]
    if is_split and (block_size != group.kernel_block_size or group.kernel_block_stride):
        return HandOver.CACHE_LAYOUT
    return VllmCache(speculator.block_tables, group, platform, attentions, readers)


class VllmCache(DraftCache):
    def __init__(
        self,
        block_tables: Any,
        group: Any,
        platform: VllmPlatform,
        attentions: Sequence[Any],
        readers: Sequence[Sequence[Reader]],
    ) -> None:
        self._group = group
        self._platform = platform
        self._attentions = attentions
        self._memory = attentions[0].kv_cache
        self._table: Tensor = block_tables.input_block_tables[group.kv_cache_group_id]
        self._blocks_per_entry = block_tables.block_sizes[group.kv_cache_group_id] // readers[0][0].block_size
        self.readers = readers
        self.max_blocks = self._table.shape[1] * self._blocks_per_entry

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
        table = self._table[:num_reqs]
        return Batch(
            states=[part[:num_tokens] for part in states] if with_states else [],
            token_ids=inputs.input_ids[:num_tokens],
            positions=inputs.positions[:num_tokens],
            slots=arguments["slot_mappings"][self._attentions[0].layer_name][:num_tokens],
            query_starts=inputs.query_start_loc[:num_reqs],
            query_ends=inputs.query_start_loc[1 : num_reqs + 1],
            seq_lens=inputs.seq_lens[:num_reqs],
            num_rejected=arguments["num_rejected"],
            next_tokens=next_tokens,
            block_table=table if self._blocks_per_entry == 1 else self._group.map_to_kernel_block_table(table),
            progress=Progress(
                query_lens=inputs.num_scheduled_tokens,
                context_lens=self._platform.host_context_lens(inputs),
                prompt_lens=inputs.prefill_len_np,
                all_decode=inputs.decode_graph_eligible,
            ),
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
