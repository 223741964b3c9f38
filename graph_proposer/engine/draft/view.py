"""Gives the round vLLM's layers: their tensors where those are plain, and otherwise the layer, called whole."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from graph_proposer.engine.draft.block_sampling import block_sampler
from graph_proposer.engine.draft.context import forward_context, tensor_of
from graph_proposer.engine.draft.layers import (
    has_experts,
    is_sequence_parallel,
    is_transformers_wrapper,
    logits_processor_of,
)
from graph_proposer.engine.draft.shortlist import Shortlist
from graph_proposer.engine.loading.embedding_scale import missing_scale
from graph_proposer.engine.platforms.default import VllmPlatform, needs_stocks_sampler
from graph_proposer.families.family import Architecture
from graph_proposer.families.view import BlockSetUp, CommonWeights, ModuleView
from graph_proposer.round.derived import Derived
from graph_proposer.round.operators.portable import Dense, Layer
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import HeadWeights, LayerWeights


class VllmView(ModuleView):
    def __init__(
        self,
        speculator: Any,
        platform: VllmPlatform,
        architecture: Architecture[HeadWeights],
        shortlist: Shortlist | None,
        derived: Derived,
    ) -> None:
        self._speculator = speculator
        self._model = speculator.model
        self._platform = platform
        self._norms_add_one = architecture.norms_add_one
        self._shortlist = shortlist
        self.derived = derived
        self.layers = [self._at(path) for path in architecture.layers(self)]
        # It has the width, dtype and device of the draft's activations.
        self._like: Tensor = self.layers[0].post_attention_layernorm.weight

    def has(self, path: str) -> bool:
        try:
            return self._at(path) is not None
        except AttributeError:
            return False

    def flag(self, path: str) -> bool:
        return self.has(path) and bool(self._at(path))

    def integer(self, path: str) -> int:
        return int(self._at(path))

    def real(self, path: str) -> float:
        return float(self._at(path))

    def children(self, path: str) -> list[str]:
        return [f"{path}.{name}" for name, _ in self._at(path).named_children()]

    def tensor(self, path: str) -> Tensor:
        return tensor_of(self._at(path))

    def norm(self, path: str) -> Tensor:
        return self._norm(self._at(path))

    def linear(self, path: str) -> Dense | Layer:
        return self._linear(self._at(path))

    def logits_addend(self, path: str) -> Dense | Layer:
        layer = self._output(self._at(path), logits_processor_of(self._model).org_vocab_size, with_bias=False).layer
        if self._shortlist is None:
            return layer
        rows = self._shortlist.only_layer().rows
        if isinstance(layer, Dense):
            return Dense(self.derived.copy(lambda: layer.weight[rows]))
        return lambda x: layer(x)[..., rows]

    def common_weights(self, lm_head: str = "lm_head") -> CommonWeights:
        model, first_layer = self._model, self.layers[0]
        attention = first_layer.self_attn
        rotary = getattr(attention, "rotary_emb", None)
        if self._shortlist:  # to the round, the list is a reduced vocabulary like any head's own
            short = self._shortlist.only_layer()
            output = self._output(short.layer, short.size, with_bias=True)
            d2t: Tensor | None = short.d2t
        else:
            # vLLM's own models ignore the bias of their output layer.
            vocab_size = logits_processor_of(model).org_vocab_size
            output = self._output(self._at(lm_head), vocab_size, with_bias=is_transformers_wrapper(model))
            d2t = self.tensor("draft_id_to_target_id") if self.has("draft_id_to_target_id") else None
        return CommonWeights(
            layers=[self._decoder_layer(layer) for layer in self.layers],
            embed_tokens=self._embedding(model.model.embed_tokens),
            lm_head=output,
            d2t=d2t,
            eps=first_layer.post_attention_layernorm.variance_epsilon,
            num_heads=attention.attn.num_heads,
            head_dim=attention.attn.head_size,
            cos_sin=self._table_of_transformers() if rotary is None else rotary.cos_sin_cache.to(self._like),
            interleaved_rotary=rotary is not None and not rotary.is_neox_style,
            gated_attention=bool(getattr(attention, "attn_output_gate", False)),
        )

    def block_set_up(self) -> BlockSetUp:
        speculator, sample = self._speculator, None
        if needs_stocks_sampler(speculator):
            sample = self._platform.whole(block_sampler(speculator, self.derived), (), speculator.draft_tokens)
        return BlockSetUp(
            mask_token_id=speculator.parallel_drafting_token_id,
            causal=self._model.get_draft_attn_causal(),
            sample_from_anchor=speculator.sample_from_anchor,
            input_embedding_scale=missing_scale(self._model),
            sample=sample,
        )

    def call(self, path: str, x: Tensor) -> Tensor:
        result: Tensor = self._at(path)(x)
        return result

    def _at(self, path: str) -> Any:
        return attrgetter(path)(self._model)

    def _decoder_layer(self, layer: Any) -> LayerWeights:
        """vLLM's decoder layers agree on these names."""
        attention, is_dense = layer.self_attn, not has_experts(layer)
        return LayerWeights(
            input_layernorm=self._norm_if_any(layer.input_layernorm),
            qkv_proj=self._linear(attention.qkv_proj),
            q_norm=self._norm_if_any(getattr(attention, "q_norm", None)),
            k_norm=self._norm_if_any(getattr(attention, "k_norm", None)),
            sliding_window=attention.attn.sliding_window,
            o_proj=self._linear(attention.o_proj),
            post_attention_layernorm=self._norm(layer.post_attention_layernorm),
            gate_up_proj=self._linear(layer.mlp.gate_up_proj) if is_dense else None,
            down_proj=self._linear(layer.mlp.down_proj) if is_dense else None,
            experts=None if is_dense else self._experts(layer),
        )

    def _norm(self, layer: Any) -> Tensor:
        weight = tensor_of(layer.weight)
        return self.derived.copy(lambda: 1 + weight) if self._norms_add_one else weight

    def _norm_if_any(self, layer: Any) -> Tensor | None:
        return None if layer is None or isinstance(layer, nn.Identity) else self._norm(layer)

    def _linear(self, layer: Any) -> Dense | Layer:
        is_split = isinstance(layer, ColumnParallelLinear)
        gathers = is_split and layer.gather_output and layer.tp_size > 1
        if self._platform.is_matrix(layer) and not gathers:
            return _dense(layer)
        call = self._called(layer, layer.output_size_per_partition if is_split and not gathers else _width(layer))
        return self._summed(call) if isinstance(layer, RowParallelLinear) and not layer.reduce_results else call

    def _embedding(self, layer: Any) -> VocabShard:
        # A target's embedding may do more than look up, such as scale. Only vLLM's own forward is known not to.
        is_lookup = type(layer).forward.__module__.startswith(("vllm.model_executor.layers.", "vllm_ascend."))
        size = getattr(layer, "org_vocab_size", None) or layer.num_embeddings
        if is_lookup and self._platform.is_matrix(layer):
            return _shard(layer, Dense(tensor_of(layer.weight)), size)
        return VocabShard(self._called(layer, layer.embedding_dim), start=0, size=0, total=size)

    def _output(self, layer: Any, vocab_size: int, *, with_bias: bool) -> VocabShard:
        if self._platform.is_matrix(layer):
            return _shard(layer, _dense(layer) if with_bias else Dense(tensor_of(layer.weight)), vocab_size)
        bias = layer.bias if with_bias else None
        call = self._called(lambda x: layer.quant_method.apply(layer, x, bias), layer.num_embeddings_per_partition)
        return _shard(layer, call, vocab_size)

    def _experts(self, layer: Any) -> Layer:
        def experts(x: Tensor) -> Any:
            with forward_context(self._speculator.vllm_config, len(x)):
                # A fused kernel may work in place. Sequence-parallel experts copy their share anyway.
                return layer.mlp(x if is_sequence_parallel(layer) else x.clone())

        call = self._called(experts, len(self._like))
        return self._summed(call) if getattr(layer, "mlp_output_is_partial", False) else call

    def _summed(self, layer: Layer) -> Layer:
        """For a layer that leaves the sum across ranks to the next norm, or to a sequence-parallel decoder layer."""
        return lambda x: self._platform.ranks.sum(layer(x))

    def _called(self, layer: Callable[[Tensor], Any], width: int) -> Layer:
        def call(x: Tensor) -> Tensor:
            # vLLM's layers take [num_tokens, width], and some return their bias beside the result.
            result = layer(x.flatten(0, 1))
            return torch.unflatten(result[0] if isinstance(result, tuple) else result, 0, x.shape[:2])

        return self._platform.whole(call, (width,), self._like)

    def _table_of_transformers(self) -> Tensor:
        """Transformers has no table. It computes the cosines and sines on each call, with each half twice."""
        positions = torch.arange(self._model.model_config.max_model_len, device=self._like.device)
        cos_and_sin = self._model.model.rotary_emb(self._like, positions[None])
        return torch.cat([part[0].chunk(2, -1)[0] for part in cos_and_sin], -1)


def _dense(layer: Any) -> Dense:
    bias = getattr(layer, "bias", None)
    return Dense(tensor_of(layer.weight), None if bias is None else tensor_of(bias))


def _width(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.output_size)


def _shard(layer: Any, borrowed: Dense | Layer, vocab_size: int) -> VocabShard:
    start, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    return VocabShard(borrowed, start, size=max(0, min(end, vocab_size) - start), total=vocab_size)
