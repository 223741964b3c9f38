"""vLLM's own draft module as the self-check's reference. It knows every variant that a checkpoint can ask for.

The module runs without its paged attention. So it needs no metadata from an attention backend, writes no cache and
calls no connector.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.reference import Stages
from graph_proposer.selfcheck.stepwise import Reference
from graph_proposer.engine.draft.view import forward_context, has_experts
from graph_proposer.swap import swapped


class StockModule(Reference):
    def __init__(self, model: Any, layers: Sequence[Any], vllm_config: Any) -> None:
        self.model, self.layers, self.vllm_config = model, layers, vllm_config
        self.attentions = [layer.self_attn.attn for layer in layers]

    def combine(self, states: Tensor) -> Tensor:
        with forward_context(self.vllm_config, len(states)):
            combined: Tensor = getattr(self.model, "combine_hidden_states", torch.clone)(states)
        return combined

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # On the host and in float32, so that no device kernel is on both sides of the comparison.
        attention, positions = self.attentions[layer], torch.arange(len(keys), device="cpu")
        distance = positions[-len(query) :, None] - positions
        visible = (distance >= 0) & (distance < (attention.sliding_window or len(keys)))
        by_head = [x.cpu().float().transpose(0, 1) for x in (query, keys, values)]
        attended = torch.nn.functional.scaled_dot_product_attention(
            by_head[0], by_head[1], by_head[2], visible, scale=attention.impl.scale, enable_gqa=True
        )
        return attended.transpose(0, 1).to(query)

    def stages(self, tokens: Tensor, positions: Tensor, hidden: Tensor | None, ours: Stages, shake: Layer) -> Stages:
        seen: Stages = {}

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            for name, tensor in (("queries", query), ("keys", key), ("values", value)):
                seen[name, layer] = shake(tensor.reshape(len(tokens), -1)).clone()
            return shake(ours["attention", layer].flatten(1)).clone()

        def before_mlp(layer: int, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            given, x = ours["the MLP's input", layer], args[0] if args else None
            if not (isinstance(x, Tensor) and x.dtype == given.dtype and x.numel() == given.numel()):
                return None  # a norm has quantized or split it. A fault up to here shows in the next stage
            seen["the MLP's input", layer] = x.reshape(given.shape).clone()
            is_routed = has_experts(self.layers[layer])
            return (given if is_routed else shake(given)).reshape(x.shape).clone(), *args[1:]

        inputs = {"input_ids": tokens.int(), "positions": positions.clamp(max=self._last_position())}
        with ExitStack() as stack, forward_context(self.vllm_config, len(tokens)):
            for index, layer in enumerate(self.layers):
                stack.enter_context(swapped(self.attentions[index], "forward", partial(attention, index)))
                stack.enter_context(layer.mlp.register_forward_pre_hook(partial(before_mlp, index)))
            for module in self._rounding_modules():
                stack.enter_context(module.register_forward_hook(lambda _, args, result: shake(result)))
            result = self.model(**inputs, **{} if hidden is None else {"hidden_states": hidden.clone()})
        states, fed_back = result if isinstance(result, tuple) else (result, result)
        last = len(self.layers) - 1
        return seen | {("states", last): states, ("the next step's input", last): fed_back}

    def _rounding_modules(self) -> set[Any]:
        """The innermost ones. Experts count as one, so that their router is not shaken."""
        experts = {layer.mlp for layer in self.layers if has_experts(layer)}
        within = {module for each in experts for module in each.modules()}
        return {
            module for module in self.model.modules() if not any(True for _ in module.children())
        } - within | experts

    def _last_position(self) -> int:
        """A request at the length limit drafts past the rotary table, and the round then takes its last row."""
        rotary = getattr(self.layers[0].self_attn, "rotary_emb", None)
        return int(self.model.model_config.max_model_len if rotary is None else len(rotary.cos_sin_cache)) - 1
