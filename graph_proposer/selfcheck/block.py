"""The stages of a block draft's round, and what vLLM's module makes of each, for the self-check."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graph_proposer.round.operators.portable import Layer
from graph_proposer.selfcheck.reference import Comparison, Run, Stages
from graph_proposer.selfcheck.taps import Stage
from graph_proposer.engine.draft.view import forward_context
from graph_proposer.swap import swapped

if TYPE_CHECKING:  # it imports this package
    from graph_proposer.engine.draft.reference import StockModule


class BlockComparison(Comparison):
    written, picked_from = ("the fresh keys", "the fresh values"), "what the drafts are picked from"

    def __init__(self, module: StockModule) -> None:
        self._module, self._last = module, len(module.layers) - 1

    def stages(self, run: Run, seen: dict[Stage, list[Tensor]]) -> Stages:
        stages = {stage: once[0] for stage, (once,) in seen.items()}
        for name, rows in zip(self.written, (run.outputs.keys, run.outputs.values), strict=True):
            stages |= {(name, layer): each[: run.survivors] for layer, each in enumerate(rows)}
        return stages | {(self.picked_from, self._last): run.outputs.states[0]}

    def expect(self, runs: Sequence[Run], ours: Stages, shake: Layer) -> Stages:
        """All runs in one pass. The block's layout is vLLM's too, and not taken from our round."""
        module, model = self._module, self._module.model
        config = module.vllm_config.speculative_config.speculator_config
        k, length = config.num_speculative_tokens, config.num_query_tokens
        anchors = torch.stack([run.batch.next_tokens for run in runs])
        tokens = torch.cat([anchors, anchors.new_full((len(runs), length - 1), model.model.mask_token_id)], 1)
        starts = torch.stack([run.batch.positions[:1] + run.survivors for run in runs])
        positions = starts + torch.arange(length, device=tokens.device)
        expected = self._fresh(runs, shake) | module.stages(tokens.flatten(), positions.flatten(), None, ours, shake)

        states = expected.pop(("states", self._last)).view(len(runs), length, -1)[:, -k:].flatten(0, 1)
        if hasattr(model, "markov_embed"):
            previous = torch.cat([anchors, torch.cat([run.outputs.drafts[:, :-1] for run in runs])], 1).flatten()
            states = torch.cat([states, model.markov_embed(previous.clamp(0, model.config.vocab_size - 1))], 1)
        expected[self.picked_from, self._last] = states

        scale = module.layers[0].self_attn.v_scale or 1
        for layer in range(self._last + 1):
            expected["values", layer] = expected["values", layer] / scale  # we look at ours before they are scaled
            expected["attention", layer] = torch.cat([self._attend(layer, run, shake) for run in runs])
        return expected

    def _fresh(self, runs: Sequence[Run], shake: Layer) -> Stages:
        """What the module would write to the cache for the fresh positions."""
        states = torch.cat([run.batch.states[0][: run.survivors] for run in runs])
        positions = torch.cat([run.batch.positions[: run.survivors] for run in runs])
        module, seen = self._module, Stages()

        def note(attention: Any, keys: Tensor, values: Tensor, *_: Any) -> None:
            for name, rows in zip(self.written, (keys, values), strict=True):
                seen[name, module.attentions.index(attention)] = shake(rows).clone()

        hidden = shake(module.combine(shake(states)))
        with ExitStack() as stack, forward_context(module.vllm_config, len(states)):
            for attention in module.attentions:
                stack.enter_context(swapped(attention.impl, "do_kv_cache_update", note))
            module.model.precompute_and_store_context_kv(hidden, positions, torch.full_like(positions, -1))
        return seen

    def _attend(self, layer: int, run: Run, shake: Layer) -> Tensor:
        """On the host and in float32, so that no device kernel is on both sides of the comparison."""
        attention = self._module.layers[layer].self_attn
        ours = {name: rows.cpu() for (name, depth), rows in run.stages.items() if depth == layer}
        block = ours["keys"], ours["values"] * (attention.v_scale or 1)
        keys, values = (
            torch.cat([run.cached[name, layer], ours[name], own]).float().transpose(0, 1)
            for name, own in zip(self.written, block, strict=True)
        )
        query, positions = shake(ours["queries"]), torch.arange(keys.shape[1])
        distance = positions[-len(query) :, None] - positions
        is_near = distance.abs() < (attention.sliding_window or len(positions))
        visible = is_near & (distance >= 0) if attention.causal else is_near
        attended = torch.nn.functional.scaled_dot_product_attention(
            query.float().transpose(0, 1), keys, values, visible, scale=attention.scaling, enable_gqa=True
        )
        return shake(attended.transpose(0, 1).to(query))
