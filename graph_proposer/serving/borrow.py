"""Borrows the tensors that vLLM loaded and the cache that it allocated. Nothing here copies one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from graph_proposer.draft.eagle3 import Eagle3Weights
from graph_proposer.draft.operators import Dense, Layer
from graph_proposer.draft.sharding import Ranks, VocabShard


def is_unquantized(layer: Any) -> bool:
    return isinstance(layer.quant_method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)


def tensor_parallel_ranks() -> Ranks:
    group = get_tp_group()
    return Ranks() if group.world_size == 1 else Ranks(group.rank_in_group, group.world_size, group.all_reduce)


def borrow_eagle3(model: Any, is_plain: Callable[[Any], bool] = is_unquantized) -> Eagle3Weights:
    """From vLLM's Llama-style head. A layer whose weight is not plain is called whole."""

    def linear(layer: Any, call: Callable[[Tensor], Any] | None = None) -> Dense | Layer:
        if not is_plain(layer):
            return _on_packed_tokens(call or layer)
        bias = getattr(layer, "bias", None)
        return Dense(_tensor(layer.weight), None if bias is None else _tensor(bias))

    def vocab_shard(layer: Any, borrowed: Dense | Layer, vocab_size: int) -> VocabShard:
        start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        return VocabShard(borrowed, start, max(0, min(end, vocab_size) - start))

    inner, lm_head = model.model, model.lm_head
    layer, embed = inner.layers[0], inner.embed_tokens
    attention = layer.self_attn
    has_fc = inner.use_aux_hidden_state
    # A target's embedding may do more than look up, such as scale: only vLLM's own forward is known not to.
    is_lookup = type(embed).forward.__module__.startswith(("vllm.model_executor.layers.", "vllm_ascend."))
    return Eagle3Weights(
        embed_tokens=(
            vocab_shard(embed, Dense(_tensor(embed.weight)), embed.org_vocab_size)
            if is_lookup and is_plain(embed)
            else VocabShard(lambda tokens: embed(tokens.flatten()).unflatten(0, tokens.shape), 0, 0)
        ),
        fc=linear(inner.fc) if has_fc else None,
        qkv_proj=linear(attention.qkv_proj),
        o_proj=linear(attention.o_proj),
        gate_up_proj=linear(layer.mlp.gate_up_proj),
        down_proj=linear(layer.mlp.down_proj),
        lm_head=vocab_shard(
            lm_head, linear(lm_head, lambda x: lm_head.quant_method.apply(lm_head, x)), model.config.draft_vocab_size
        ),
        d2t=None if model.draft_id_to_target_id is None else _tensor(model.draft_id_to_target_id),
        cos_sin=attention.rotary_emb.cos_sin_cache.to(inner.norm.weight),
        input_layernorm=_tensor(layer.input_layernorm.weight),
        hidden_norm=_tensor(layer.hidden_norm.weight),
        post_attention_layernorm=_tensor(layer.post_attention_layernorm.weight),
        norm=_tensor(inner.norm.weight),
        eps=model.config.rms_norm_eps,
        num_heads=attention.num_heads,
        states_width=inner.fc_input_size if has_fc else model.config.hidden_size,
        norm_before_fc=_tensor(inner.input_norm.weight) if has_fc and inner.norm_before_fc else None,
        fc_norm=[_tensor(norm.weight) for norm in inner.fc_norm or ()] if has_fc else (),
        norm_before_residual=bool(getattr(model.config, "norm_before_residual", False)),
        norm_output=bool(inner.norm_output),
    )


def split_cache(attention: Any) -> tuple[Tensor, Tensor] | None:
    """Views [blocks, block_size, kv_heads, dim] of a layer's keys and values, or None for an unknown layout."""
    cache = attention.kv_cache
    # vLLM's logical order is [blocks, kv_heads, block_size, key | value], whatever strides the backend chose.
    expected = attention.num_kv_heads, 2 * attention.head_size
    if not isinstance(cache, Tensor) or cache.dim() != 4 or cache.shape[1::2] != expected:
        return None
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    return keys, values


def _tensor(parameter: Tensor) -> Tensor:
    """The same memory as a plain tensor: tracers fail on vLLM's parameter subclasses."""
    return parameter.data.as_subclass(torch.Tensor)


def _on_packed_tokens(layer: Callable[[Tensor], Any]) -> Layer:
    """vLLM's layers take [num_tokens, width], and some return their bias beside the result."""

    def call(x: Tensor) -> Tensor:
        result = layer(x.flatten(0, 1))
        return torch.unflatten(result[0] if isinstance(result, tuple) else result, 0, x.shape[:2])

    return call
