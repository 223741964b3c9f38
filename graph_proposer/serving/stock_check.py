"""Holds our eager round to vLLM's own draft module, which knows every variant that a checkpoint can ask for.

The module runs on a whole short text, with plain attention in place of its paged one. So it needs no metadata from an
attention backend, writes no cache and calls no connector.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from graph_proposer.draft.round import RoundOutputs
from graph_proposer.selfcheck.judge import Judge
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.serving.lender import forward_context


class Pass(NamedTuple):
    keys: Tensor  # [layers, length, kv_heads, dim], as is `values`
    values: Tensor
    # Of the last position alone.
    attended: Tensor  # [heads, dim]
    state: Tensor  # [hidden], as is `hidden`
    hidden: Tensor


class StockModule:
    def __init__(self, model: Any, attentions: Sequence[Any], vllm_config: Any) -> None:
        self._model, self._attentions, self._vllm_config = model, attentions, vllm_config

    def combine(self, states: Tensor) -> Tensor:
        with forward_context(self._vllm_config, len(states)):
            combined: Tensor = getattr(self._model, "combine_hidden_states", torch.clone)(states)
        return combined

    def logits(self, states: Tensor) -> Tensor:
        with forward_context(self._vllm_config, len(states)):
            logits: Tensor = self._model.compute_logits(states)
        return logits

    def __call__(self, tokens: Tensor, hidden: Tensor | None, last_position: int) -> Pass:
        """Positions stop at the end of the rotary table, as the round's do."""
        seen: list[tuple[Tensor, ...]] = []
        positions = torch.arange(len(tokens), device=tokens.device).clamp(max=last_position)
        inputs = {"input_ids": tokens.int(), "positions": positions}
        with ExitStack() as stack, forward_context(self._vllm_config, len(tokens)):
            for attention in self._attentions:
                stack.enter_context(patch.object(attention, "forward", partial(_attend, attention, seen.append)))
            result = self._model(**inputs, **{} if hidden is None else {"hidden_states": hidden.clone()})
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


def stock_fault(stock: StockModule, probes: Probes, judge: Judge, window: int | None) -> str | None:
    """From the start of a text with nothing rejected, and then past a block's edge with most drafts rejected."""
    dispatcher = probes.dispatcher
    longest = min(probes.capacity, probes.max_context, window or probes.capacity)
    for context, survivors in ((0, dispatcher.k + 1), (min(dispatcher.readers[0].block_size + 5, longest), 1)):
        if fault := judge.fault(*both_rounds(stock, probes, context, survivors), num_reqs=1):
            return fault
    return None


def both_rounds(stock: StockModule, probes: Probes, context: int, survivors: int) -> tuple[RoundOutputs, RoundOutputs]:
    """Ours, and what the module computes when it is fed our drafts."""
    dispatcher = probes.dispatcher
    batch, (tokens, states) = probes.batch([context], [survivors]), probes.text(context)
    tokens = torch.cat([tokens, batch.token_ids[:survivors], batch.next_tokens])[dispatcher.head.shift :]
    hidden = stock.combine(torch.cat([states, batch.states[0][:survivors]])) if batch.states else None
    last_position = len(dispatcher.head.weights.cos_sin) - 1
    passes = [stock(tokens, hidden, last_position)]
    probes.write_context(passes[0].keys, passes[0].values)
    found = dispatcher.run_eagerly(dispatcher.fill(batch, 1))

    for draft in found.drafts[0, :-1].clamp(0, dispatcher.head.weights.vocab_size - 1):
        tokens = torch.cat([tokens, draft[None]])
        hidden = None if hidden is None else torch.cat([hidden, passes[-1].hidden[None]])
        passes.append(stock(tokens, hidden, last_position))
    columns = torch.arange(dispatcher.k + 1, device=tokens.device)
    fresh = context + columns.clamp(max=survivors - 1)
    return found, RoundOutputs(
        drafts=found.drafts,
        keys=passes[0].keys[:, fresh],
        values=passes[0].values[:, fresh],
        slots=torch.where(columns < survivors, batch.slots, -1),
        attended=torch.stack([each.attended for each in passes])[None],
        states=torch.stack([each.state for each in passes])[None],
    )
