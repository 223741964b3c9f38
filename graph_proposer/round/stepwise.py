"""The round that drafts one token in each step, as EAGLE does.

A request has `c` committed positions in the cache. The target has just run up to k + 1 fresh ones, of which the first
`n` survived verification. Each step attends to the context (those `c`) and to the tail (the `n` fresh positions and
the ones drafted so far). So the round is a pure function with static shapes, and it is the whole graph.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from graph_proposer.round.attention.layer import LayerAttention
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.base import Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.observer import Observer
from graph_proposer.round.projection import every_row


class StepwiseRound(Round):
    def draft(self, inputs: RoundInputs, host_lengths: list[int], steps: int, observer: Observer) -> RoundOutputs:
        head, k = self.head, self.k
        rotary = head.layers[0].qkv.rotary
        fresh = head.operators.unpack(inputs, head.shift)
        shape = TailShape(fresh.num_visible, fresh.context_lens, room=self.head_steps - 1)
        start_tail = partial(head.operators.tail, shape=shape)
        attentions = [LayerAttention(read, start_tail) for read in self._open_contexts(inputs, fresh, host_lengths)]

        tokens = fresh.tokens
        hidden = observer.rounded(head.combine(fresh.states))
        ahead = rotary.angles(fresh.ahead)
        drafts, last_attentions, states = [], [], []
        for step in range(steps):
            # The first step runs on all fresh positions, and each later step on the newest position alone.
            newest = ahead.of_step(step)
            at = rotary.angles(fresh.positions) if step == 0 else newest
            x, residual = observer.rounded(head.enter(tokens, hidden, at.positions))
            for layer, attention in zip(head.layers, attentions, strict=True):
                if layer.index > 0:
                    x, residual = observer.rounded(layer.before_attention(x, residual))
                rows, query_at = every_row, at
                if step == 0 and layer is head.layers[-1]:  # the other fresh rows only give their keys and values
                    rows, query_at = fresh.last_row, newest
                query, keys, values, gate = layer.project(x, at, rows, query_at, observer)
                attended = attention(query, keys, values, query_at.positions)
                x, residual = layer.after_attention(attended, rows(residual), gate, observer)
            x, hidden = head.leave(x, residual, observer)
            tokens = head.sampler(x, newest.positions + head.shift, step) if head.sampler else head.pick(x)
            tokens = observer.picked(tokens, step)
            drafts.append(tokens)
            last_attentions.append(attended)
            states.append(x)

        if steps < self.head_steps:
            drafts.append(tokens.new_full((len(tokens), self.head_steps - steps), -1))
        keys = _cache_rows([attention.fresh_keys for attention in attentions], k)
        values = _cache_rows([attention.fresh_values for attention in attentions], k)
        slots = self._slots_to_write(inputs, fresh)
        return RoundOutputs(_join(drafts), keys, values, slots, _join(last_attentions), _join(states))

    @property
    def needs_prefill(self) -> bool:
        return len(self.readers) > 1 or self.head.shift == 0

    def cache_rows(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """A first layer's keys and values depend on no other position, so a prompt needs no attention and no MLP."""
        states = torch.cat(list(batch.states), -1)[None]  # [1, num_tokens, states_width]
        tokens = batch.shifted_tokens()[None]
        positions = batch.positions[None]
        x, _ = self.head.enter(tokens, self.head.combine(states), positions)
        qkv = self.head.layers[0].qkv
        keys, values = qkv.keys_values(x, qkv.rotary.angles(positions.int()))
        yield keys[0], values[0]


def _cache_rows(of_layers: list[Tensor], k: int) -> Tensor:
    """Returns [layers, num_reqs * (k + 1), kv_heads, dim], given each layer's [num_reqs, length, kv_heads, dim]."""
    return _join([rows[None] for rows in of_layers], dim=0)[:, :, : k + 1].flatten(1, 2)


def _join(tensors: list[Tensor], dim: int = 1) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]  # a single tensor needs no copy
