"""Lets one of stock's rounds run again as if for the first time, and says where that is not known to work."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from graph_proposer.serving import handover
from graph_proposer.serving.frontend.stock_class import stock_config_class
from graph_proposer.serving.platforms.base import Platform
from graph_proposer.serving.step import Step

# MTP with several modules carries these from round to round.
_CARRIED = "cached_draft_input_ids", "cached_draft_input_embeds", "cached_target_hidden_states", "num_cached_tokens"
_HAND_OVERS = "pipeline parallelism", "context parallelism", "micro-batching", "watermarking", "adaptive verification"

# Each row takes a VllmConfig. These have state of their own, or ranks that would have to run the round again too.
_IN_SETTINGS: dict[str, Callable[[Any], object]] = {
    "data parallelism": lambda c: c.parallel_config.data_parallel_size > 1,
    **{reason: handover.IN_SETTINGS[reason] for reason in _HAND_OVERS},
    "experts that are sequence-parallel or rebalanced": handover.moves_experts,
    "a KV connector": lambda c: c.kv_transfer_config is not None,
    "a quantized KV cache": lambda c: c.cache_config.cache_dtype != "auto",
}


def rewind_obstacle(platform: Platform) -> str | None:
    speculator, config = platform.speculator, platform.speculator.vllm_config
    if reason := next((reason for reason, matches in _IN_SETTINGS.items() if matches(config)), None):
        return reason
    stock_class = stock_config_class(config.speculative_config).speculator_class.rpartition(".")[2]
    if stock_class not in platform.compared_speculators:
        return "this kind of draft"
    sizes = speculator.block_tables.block_sizes
    is_known = all(platform.can_rewind(layer, sizes[group]) for group, layer in _layers(speculator))
    return None if is_known else "this kind of attention or KV cache"


class Rewind:
    """Make it before the round's first step runs. Whatever else a round writes, the next run writes anew."""

    def __init__(self, platform: Platform, step: Step) -> None:
        speculator = platform.speculator
        # The target's states may lie in the memory pool that the graphs share.
        self._step = step._replace(
            last_hidden_states=step.last_hidden_states.clone(),
            aux_hidden_states=step.aux_hidden_states and [each.clone() for each in step.aux_hidden_states],
        )
        # The first step reads its cache slots from a buffer that the later steps then fill with theirs.
        whole = [speculator.block_tables.slot_mappings, *(getattr(speculator, name, None) for name in _CARRIED)]
        whole += platform.overwritten_metadata(step)
        # A rejected position keeps whatever input the buffers held, and its keys are written too.
        inputs = [speculator.input_buffers.input_ids, speculator.input_buffers.positions]
        inputs += [getattr(speculator, name, None) for name in ("hidden_states", "inputs_embeds")]
        whole += [each[: step.input_batch.num_tokens_after_padding] for each in inputs if each is not None]
        self._whole = [(tensor, tensor.clone()) for tensor in whole if tensor is not None]
        self._slots = [(cache, index, cache[index]) for cache, index in _slots_ahead(platform, step)]

    def __call__(self) -> Step:
        for tensor, saved in self._whole:
            tensor.copy_(saved)
        for cache, index, saved in self._slots:
            cache[index] = saved
        return self._step


def _slots_ahead(platform: Platform, step: Step) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor]]]:
    """The k + 1 slots after each request's last. A second run must not read there what the first one wrote."""
    speculator = platform.speculator
    tables, num_reqs = speculator.block_tables, step.input_batch.num_reqs
    for group, layer in _layers(speculator):
        for part in platform.caches_read_ahead(layer):
            table, size = tables.input_block_tables[group][:num_reqs], tables.block_sizes[group]
            ahead = torch.arange(speculator.num_speculative_steps + 1, device=table.device)
            positions = (step.input_batch.seq_lens[:num_reqs, None] + ahead).clamp(max=table.shape[1] * size - 1)
            yield part, (table.gather(1, positions // size).long(), positions % size)


def _layers(speculator: Any) -> Iterator[tuple[int, Any]]:
    """The draft's layers that have a cache, each after its cache group."""
    layers = speculator.vllm_config.compilation_config.static_forward_context
    for group in (group for groups in speculator.attn_groups for group in groups):
        yield from ((group.kv_cache_group_id, layers[name]) for name in group.layer_names)
