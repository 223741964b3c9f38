"""vLLM's own draft module as the self-check's reference. It knows every variant that a checkpoint can ask for.

The module runs on a whole short text, with plain attention in place of its paged one. So it needs no metadata from an
attention backend, writes no cache and calls no connector.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graph_proposer.selfcheck.reference import Pass, Reference
from graph_proposer.serving.models.lender import forward_context
from graph_proposer.swap import swapped


class StockModule(Reference):
    def __init__(self, model: Any, attentions: Sequence[Any], vllm_config: Any) -> None:
        self.model, self.attentions, self.vllm_config = model, attentions, vllm_config

    def combine(self, states: Tensor) -> Tensor:
        with forward_context(self.vllm_config, len(states)):
            combined: Tensor = getattr(self.model, "combine_hidden_states", torch.clone)(states)
        return combined

    def logits(self, states: Tensor) -> Tensor:
        with forward_context(self.vllm_config, len(states)):
            logits: Tensor = self.model.compute_logits(states)
        return logits

    def __call__(self, tokens: Tensor, hidden: Tensor | None, last_position: int) -> Pass:
        seen: list[tuple[Tensor, ...]] = []
        positions = torch.arange(len(tokens), device=tokens.device).clamp(max=last_position)
        inputs = {"input_ids": tokens.int(), "positions": positions}
        with ExitStack() as stack, forward_context(self.vllm_config, len(tokens)):
            for attention in self.attentions:
                stack.enter_context(swapped(attention, "forward", partial(_attend, attention, seen.append)))
            result = self.model(**inputs, **{} if hidden is None else {"hidden_states": hidden.clone()})
        states, hiddens = result if isinstance(result, tuple) else (result, result)
        keys, values, attended = zip(*seen, strict=True)
        return Pass(torch.stack(keys), torch.stack(values), attended[-1][-1], states[-1], hiddens[-1])


def _attend(layer: Any, record: Callable[[Any], None], query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    # On the host, so that no device kernel is on both sides of the comparison.
    query, key, value = (x.reshape(len(x), -1, layer.head_size).clone() for x in (query, key, value))
    distance = torch.arange(len(key), device="cpu")[:, None] - torch.arange(len(key), device="cpu")
    visible = (distance >= 0) & (distance < (layer.sliding_window or len(key)))
    by_head = [x.cpu().float().transpose(0, 1) for x in (query, key, value)]
    attended = torch.nn.functional.scaled_dot_product_attention(
        by_head[0], by_head[1], by_head[2], visible, scale=layer.impl.scale, enable_gqa=True
    )
    attended = attended.transpose(0, 1).to(query)
    record((key, value, attended.clone()))
    return attended.flatten(1)
