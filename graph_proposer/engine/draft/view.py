"""Lends vLLM's layers to the round: their tensors where those are plain, and otherwise the layer, called whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from graph_proposer.round.derived import Derived
from graph_proposer.round.operators.portable import Dense, Layer
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import BlockWeights
from graph_proposer.round.ranks import RankGroup
from graph_proposer.serving.platform import Platform


def has_experts(layer: Any) -> bool:
    return hasattr(layer.mlp, "experts")


@contextmanager
def forward_context(vllm_config: Any, num_tokens: int) -> Iterator[None]:
    """For calls of vLLM's layers outside a step. With every rank's size given, it is no collective."""
    sizes = torch.full((vllm_config.parallel_config.data_parallel_size,), num_tokens, dtype=torch.int32, device="cpu")
    with set_forward_context(None, vllm_config, num_tokens, sizes if len(sizes) > 1 else None, skip_compiled=True):
        yield


@dataclass(frozen=True)
class Lender:
    like: Tensor  # it has the dtype and device of the draft's activations
    platform: Platform
    derived: Derived
    ranks: RankGroup
    norms_add_one: bool = False  # a norm's factor is 1 + its weight

    def norm(self, layer: Any) -> Tensor:
        """The factor of an RMS norm."""
        weight = tensor_of(layer.weight)
        return self.derived.copy(lambda: 1 + weight) if self.norms_add_one else weight

    def norm_if_any(self, layer: Any) -> Tensor | None:
        return None if layer is None or isinstance(layer, nn.Identity) else self.norm(layer)

    def linear(self, layer: Any) -> Dense | Layer:
        is_split = isinstance(layer, ColumnParallelLinear)
        gathers = is_split and layer.gather_output and layer.tp_size > 1
        if self.platform.is_matrix(layer) and not gathers:
            return _dense(layer)
        call = self._called(layer, layer.output_size_per_partition if is_split and not gathers else _width(layer))
        return self._summed(call) if isinstance(layer, RowParallelLinear) and not layer.reduce_results else call

    def embedding(self, layer: Any) -> VocabShard:
        # A target's embedding may do more than look up, such as scale: only vLLM's own forward is known not to.
        is_lookup = type(layer).forward.__module__.startswith(("vllm.model_executor.layers.", "vllm_ascend."))
        size = getattr(layer, "org_vocab_size", None) or layer.num_embeddings
        if is_lookup and self.platform.is_matrix(layer):
            return _shard(layer, Dense(tensor_of(layer.weight)), size)
        return VocabShard(self._called(layer, layer.embedding_dim), 0, 0, size)

    def output(self, layer: Any, vocab_size: int, *, with_bias: bool = False) -> VocabShard:
        """Most of vLLM's models ignore the bias of their output layer."""
        bias = layer.bias if with_bias else None
        if self.platform.is_matrix(layer):
            return _shard(layer, _dense(layer) if with_bias else Dense(tensor_of(layer.weight)), vocab_size)
        call = self._called(lambda x: layer.quant_method.apply(layer, x, bias), layer.num_embeddings_per_partition)
        return _shard(layer, call, vocab_size)

    def block(self, layer: Any) -> BlockWeights:
        """vLLM's decoder layers agree on these names."""
        attention, mlp, is_dense = layer.self_attn, layer.mlp, not has_experts(layer)
        return BlockWeights(
            input_layernorm=self.norm_if_any(layer.input_layernorm),
            qkv_proj=self.linear(attention.qkv_proj),
            q_norm=self.norm_if_any(getattr(attention, "q_norm", None)),
            k_norm=self.norm_if_any(getattr(attention, "k_norm", None)),
            sliding_window=attention.attn.sliding_window,
            o_proj=self.linear(attention.o_proj),
            post_attention_layernorm=self.norm(layer.post_attention_layernorm),
            gate_up_proj=self.linear(mlp.gate_up_proj) if is_dense else None,
            down_proj=self.linear(mlp.down_proj) if is_dense else None,
            experts=None if is_dense else self._experts(layer),
        )

    def _experts(self, layer: Any) -> Layer:
        def experts(x: Tensor) -> Any:
            with forward_context(self.platform.speculator.vllm_config, len(x)):
                return layer.mlp(x.clone())  # a fused kernel may work in place

        call = self._called(experts, len(self.like))
        return self._summed(call) if getattr(layer, "mlp_output_is_partial", False) else call

    def _summed(self, layer: Layer) -> Layer:
        """For a layer that leaves the sum across ranks to the next norm, as Qwen3.5's do on NVIDIA and ROCm."""
        return lambda x: self.ranks.sum(layer(x))

    def _called(self, layer: Callable[[Tensor], Any], width: int) -> Layer:
        def call(x: Tensor) -> Tensor:
            # vLLM's layers take [num_tokens, width], and some return their bias beside the result.
            result = layer(x.flatten(0, 1))
            return torch.unflatten(result[0] if isinstance(result, tuple) else result, 0, x.shape[:2])

        return self.platform.whole(call, (width,), self.like)


def tensor_of(parameter: Tensor) -> Tensor:
    """The same memory as a plain tensor: tracers fail on vLLM's parameter subclasses."""
    return parameter.data.as_subclass(torch.Tensor)


def _dense(layer: Any) -> Dense:
    bias = getattr(layer, "bias", None)
    return Dense(tensor_of(layer.weight), None if bias is None else tensor_of(bias))


def _width(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.output_size)


def _shard(layer: Any, lent: Dense | Layer, vocab_size: int) -> VocabShard:
    start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    return VocabShard(lent, start, max(0, min(end, vocab_size) - start), vocab_size)
