"""Lets one of stock's rounds run again as if for the first time, and says where that is not known to work."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from graph_proposer.serving.frontend.stock_class import stock_config_class
from graph_proposer.serving.step import Step

_SPECULATORS = "EagleSpeculator", "MTPSpeculator", "MultiModuleMTPSpeculator", "StandaloneARSpeculator"
# MTP with several modules carries these from round to round.
_CARRIED = "cached_draft_input_ids", "cached_draft_input_embeds", "cached_target_hidden_states", "num_cached_tokens"
_ASCEND_ATTENTION = "AscendAttentionBackendImpl", "AscendMLAImpl"
_ASCEND_LAYOUTS = "use_bnsd_kv_cache", "enable_kv_nz", "fa_quant_layer", "use_flashmla"  # each stores slots otherwise

# Each row takes a VllmConfig. These have state of their own, or ranks that would have to run the round again too.
_IN_SETTINGS: dict[str, Callable[[Any], object]] = {
    "data parallelism": lambda c: c.parallel_config.data_parallel_size > 1,
    "pipeline parallelism": lambda c: c.parallel_config.pipeline_parallel_size > 1,
    "context parallelism": lambda c: (
        c.parallel_config.decode_context_parallel_size > 1 or c.parallel_config.prefill_context_parallel_size > 1
    ),
    "micro-batching": lambda c: c.parallel_config.use_ubatching,
    "experts that are sequence-parallel or rebalanced": lambda c: (
        c.parallel_config.use_sequence_parallel_moe or c.parallel_config.enable_eplb
    ),
    "a KV connector": lambda c: c.kv_transfer_config is not None,
    "watermarking": lambda c: c.watermark_config is not None,
    "adaptive verification": lambda c: c.speculative_config.enable_adaptive_verification,
    "a quantized KV cache": lambda c: c.cache_config.cache_dtype != "auto",
    "this kind of draft": lambda c: (
        stock_config_class(c.speculative_config).speculator_class.rpartition(".")[2] not in _SPECULATORS
    ),
}


def obstacle_in_settings(vllm_config: Any) -> str | None:
    return next((reason for reason, matches in _IN_SETTINGS.items() if matches(vllm_config)), None)


def obstacle_in_cache(speculator: Any) -> str | None:
    tables = speculator.block_tables
    is_known = all(_is_known(layer, tables.block_sizes[group]) for group, layer in _layers(speculator))
    return None if is_known else "this kind of attention or KV cache"


def _is_known(layer: Any, block_size: int) -> bool:
    """Sparse attention, for one, also has an indexer's cache and buffers."""
    impl = getattr(layer, "impl", None)
    if not type(impl).__module__.startswith("vllm_ascend."):
        return isinstance(layer, Attention)
    parts = _ascend_parts(layer)
    return (
        type(impl).__name__ in _ASCEND_ATTENTION
        and not any(getattr(impl, flag, False) for flag in _ASCEND_LAYOUTS)
        and {part.shape[1] for part in parts} == {block_size}
    )


class Rewind:
    """Make it before the round's first step runs. Whatever else a round writes, the next run writes anew."""

    def __init__(self, speculator: Any, step: Step) -> None:
        # The target's states may lie in the memory pool that the graphs share.
        self._step = step._replace(
            last_hidden_states=step.last_hidden_states.clone(),
            aux_hidden_states=step.aux_hidden_states and [each.clone() for each in step.aux_hidden_states],
        )
        # The later steps put their slots where the first step reads its own.
        whole = [speculator.block_tables.slot_mappings, *(getattr(speculator, name, None) for name in _CARRIED)]
        # So they do with their rotary angles, in vllm-ascend's latent attention.
        decodes = {id(x): x for x in (getattr(each, "decode", None) for each in step.attn_metadata.values())}
        whole += [getattr(decode, name, None) for decode in decodes.values() for name in ("cos", "sin")]
        # A rejected position keeps whatever input the buffers held, and its keys are written too.
        inputs = [speculator.input_buffers.input_ids, speculator.input_buffers.positions]
        inputs += [getattr(speculator, name, None) for name in ("hidden_states", "inputs_embeds")]
        whole += [each[: step.input_batch.num_tokens_after_padding] for each in inputs if each is not None]
        self._whole = [(tensor, tensor.clone()) for tensor in whole if tensor is not None]
        self._slots = [(cache, index, cache[index]) for cache, index in _slots_ahead(speculator, step)]

    def __call__(self) -> Step:
        for tensor, saved in self._whole:
            tensor.copy_(saved)
        for cache, index, saved in self._slots:
            cache[index] = saved
        return self._step


def _slots_ahead(speculator: Any, step: Step) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor]]]:
    """vllm-ascend's lengths ignore rejections. So a step reads slots ahead of it, which a run goes on to write."""
    tables, num_reqs = speculator.block_tables, step.input_batch.num_reqs
    for group, layer in _layers(speculator):
        for part in _ascend_parts(layer):
            table, size = tables.input_block_tables[group][:num_reqs], tables.block_sizes[group]
            ahead = torch.arange(speculator.num_speculative_steps + 1, device=table.device)
            positions = (step.input_batch.seq_lens[:num_reqs, None] + ahead).clamp(max=table.shape[1] * size - 1)
            yield part, (table.gather(1, positions // size).long(), positions % size)


def _layers(speculator: Any) -> Iterator[tuple[int, Any]]:
    """The draft's layers that have a cache, each after its cache group."""
    layers = speculator.vllm_config.compilation_config.static_forward_context
    for group in (group for groups in speculator.attn_groups for group in groups):
        yield from ((group.kv_cache_group_id, layers[name]) for name in group.layer_names)


def _ascend_parts(layer: Any) -> list[Tensor]:
    """Each [blocks, block_size, ...]. vLLM's own cache is one tensor, and its lengths are exact."""
    return [] if isinstance(layer.kv_cache, Tensor) else list(layer.kv_cache)
