"""vLLM's own draft module as the self-check's reference. It knows every variant that a checkpoint can ask for.

The module runs without its paged attention. So it needs no metadata from an attention backend, writes no cache and
calls no connector.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.models.utils import sequence_parallel_chunk

from graph_proposer.engine.draft.context import forward_context
from graph_proposer.engine.draft.layers import has_experts, is_sequence_parallel
from graph_proposer.engine.patches import Patch
from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.reference import Reference, Stages


class VllmReference(Reference):
    def __init__(self, model: Any, layers: Sequence[Any], vllm_config: Any, logits: Layer) -> None:
        self._model = model
        self._layers = layers
        self._attentions = [layer.self_attn.attn for layer in layers]
        self._vllm_config = vllm_config
        self._logits = logits
        self.value_scale = getattr(layers[0].self_attn, "v_scale", None) or 1.0

    def combine(self, states: Tensor) -> Tensor:
        with forward_context(self._vllm_config, len(states)):
            combined: Tensor = getattr(self._model, "combine_hidden_states", torch.clone)(states)
        return combined

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """It runs on the host and in float32, so that no device kernel is on both sides of the comparison."""
        attention = self._attentions[layer]
        positions = torch.arange(len(keys), device="cpu")
        distance = positions[-len(query) :, None] - positions
        visible = distance.abs() < (attention.sliding_window or len(keys))
        if getattr(self._layers[layer].self_attn, "causal", True):  # only a block draft's layers may look ahead
            visible &= distance >= 0
        queries, keys, values = (x.cpu().float().transpose(0, 1) for x in (query, keys, values))
        scale = attention.impl.scale
        attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        return attended.transpose(0, 1).to(query)

    def stages(self, tokens: Tensor, positions: Tensor, hidden: Tensor | None, ours: Stages, perturb: Layer) -> Stages:
        seen: Stages = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            for name, tensor in (("queries", query), ("keys", key), ("values", value)):
                seen[name, layer] = perturb(tensor.reshape(len(tokens), -1)).clone()
            return perturb(ours["attention", layer].flatten(1)).clone()

        def before_mlp(layer: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            given = ours["the MLP's input", layer]
            x = args[0] if args else None
            is_split = is_sequence_parallel(self._layers[layer])
            if is_split:
                x = tensor_model_parallel_all_gather(x, 0)[: len(tokens)]
            if not (isinstance(x, Tensor) and x.dtype == given.dtype and x.numel() == given.numel()):
                return None  # a norm has quantized it. A fault up to here shows in the next stage
            seen["the MLP's input", layer] = x.reshape(given.shape).clone()
            is_routed = has_experts(self._layers[layer])
            x = (given if is_routed else perturb(given)).reshape(x.shape).clone()
            return sequence_parallel_chunk(x) if is_split else x, *args[1:]

        inputs = {"input_ids": tokens.int(), "positions": positions.clamp(max=self._last_position())}
        if hidden is not None:
            inputs["hidden_states"] = hidden.clone()
        with ExitStack() as stack, forward_context(self._vllm_config, len(tokens)):
            for index, layer in enumerate(self._layers):
                stack.enter_context(Patch.FUSED_BLOCK_WRITE.setting(False, layer.self_attn))
                stack.enter_context(Patch.ATTENTION.setting(partial(attention, index), self._attentions[index]))
                stack.enter_context(layer.mlp.register_forward_pre_hook(partial(before_mlp, index)))
            for module in self._rounding_modules():
                stack.enter_context(module.register_forward_hook(lambda _, args, result: perturb(result)))
            result = self._model(**inputs)
        states, fed_back = result if isinstance(result, tuple) else (result, result)
        last = len(self._layers) - 1
        return seen | {("states", last): states, ("the next step's input", last): fed_back}

    def logits(self, picked_from: Tensor) -> Tensor:
        with forward_context(self._vllm_config, len(picked_from)):
            return self._logits(picked_from)

    def block_tokens(self, anchors: Tensor) -> Tensor:
        length = self._vllm_config.speculative_config.speculator_config.num_query_tokens
        return torch.cat([anchors, anchors.new_full((len(anchors), length - 1), self._model.model.mask_token_id)], 1)

    def context_keys_values(self, hidden: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        written: dict[Any, tuple[Tensor, Tensor]] = {}

        def note(attention: Any, keys: Tensor, values: Tensor, *_: Any) -> None:
            written[attention] = keys.clone(), values.clone()

        with ExitStack() as stack, forward_context(self._vllm_config, len(hidden)):
            stack.enter_context(Patch.FUSED_CONTEXT_WRITE.setting(None, self._model.model))
            for attention in self._attentions:
                stack.enter_context(Patch.WRITE_CACHE.setting(note, attention.impl))
            self._model.precompute_and_store_context_kv(hidden, positions, torch.full_like(positions, -1))
        return [written[attention] for attention in self._attentions]

    def with_previous_tokens(self, states: Tensor, previous: Tensor) -> Tensor:
        model = self._model
        if not hasattr(model, "markov_embed"):
            return states
        return torch.cat([states, model.markov_embed(previous.clamp(0, model.config.vocab_size - 1))], 1)

    def _rounding_modules(self) -> set[Any]:
        """Returns the innermost modules. A layer's experts count as one, so that their router is left alone."""
        experts = {layer.mlp for layer in self._layers if has_experts(layer)}
        within_experts = {module for each in experts for module in each.modules()}
        innermost = {module for module in self._model.modules() if not list(module.children())}
        return (innermost - within_experts) | experts

    def _last_position(self) -> int:
        """A request at the length limit drafts past the rotary table, and the round then takes its last row."""
        rotary = getattr(self._layers[0].self_attn, "rotary_emb", None)
        return int(self._model.model_config.max_model_len if rotary is None else len(rotary.cos_sin_cache)) - 1
