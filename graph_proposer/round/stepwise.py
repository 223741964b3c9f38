"""One round of drafting: k steps that read the cache and never write it.

A request has `c` committed positions in the cache. The target has just run up to k + 1 fresh ones, of which the first
`n` survived verification. Each step attends to the context (those `c`) and to the tail (the `n` fresh positions and
the ones drafted so far). So the round is a pure function with static shapes, and it is the whole graph.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.round.attention.layer import LayerAttention
from graph_proposer.round.attention.reader import Context, Reader
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.base import Prefill, Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.head import Head
from graph_proposer.round.projection import every_row
from graph_proposer.round.weights import HeadWeights


def draft_round(
    head: Head[HeadWeights],
    readers: Sequence[Reader],
    inputs: RoundInputs,
    host_lengths: list[int],
    steps: int | None = None,
) -> RoundOutputs:
    """With one reader a layer. `steps` defaults to k."""
    k, operators, rotary = inputs.token_ids.shape[1] - 1, head.operators, head.layers[0].qkv.rotary
    fresh = operators.unpack(inputs, head.shift)
    context = Context(inputs.block_table, fresh.context_lens, host_lengths, num_layers=len(head.layers))
    start_tail = partial(operators.tail, shape=TailShape(fresh.num_visible, fresh.context_lens, room=k - 1))
    layers = [
        (layer, LayerAttention(reader, context, start_tail, layer.weights.sliding_window, inputs.dropped))
        for layer, reader in zip(head.layers, readers, strict=True)
    ]

    tokens, hidden, ahead = fresh.tokens, head.combine(fresh.states), rotary.angles(fresh.ahead)
    drafts, attentions, states = [], [], []
    for step in range(steps or k):
        newest = ahead.of_step(step)
        at = newest if step else rotary.angles(fresh.positions)
        x, residual = head.enter(tokens, hidden, at.positions)
        for depth, (layer, attention) in enumerate(layers):
            if depth:
                x, residual = layer.before_attention(x, residual)
            # In the last layer, the other fresh rows only have to give their keys and values.
            rows, query_at = (fresh.last_row, newest) if step == 0 and depth == len(layers) - 1 else (every_row, at)
            query, keys, values, gate = layer.qkv.project(x, at, rows, query_at)
            attended = attention(query, keys, values, query_at.positions)
            x, residual = layer.after_attention(attended, rows(residual), gate)
        x, hidden = head.leave(x, residual)
        tokens = head.sampler(x, newest.positions + head.shift, step) if head.sampler else head.pick(x)
        drafts.append(tokens)
        attentions.append(attended)
        states.append(x)

    if len(drafts) < k:
        drafts.append(tokens.new_full((len(tokens), k - len(drafts)), -1))
    keys, values = (
        _join([layer.fresh[side][None] for _, layer in layers], 0)[:, :, : k + 1].flatten(1, 2) for side in (0, 1)
    )
    return RoundOutputs(_join(drafts), keys, values, fresh.slots.flatten(), _join(attentions), _join(states))


def prefill_keys_values(
    head: Head[HeadWeights], states: Tensor, tokens: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The cache rows [num_tokens, kv_heads, dim] of any number of packed positions.

    In a head of one layer they depend on no other position, so a prompt needs no attention and no MLP.
    """
    x, _ = head.enter(tokens[None], head.combine(states[None]), positions[None])
    qkv = head.layers[0].qkv
    keys, values = qkv.keys_values(x, qkv.rotary.angles(positions[None].int()))
    return keys[0], values[0]


def _join(tensors: list[Tensor], dim: int = 1) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]  # one needs no copy


class StepwiseRound(Round):
    @property
    def needs_prefill(self) -> bool:
        return len(self.readers) > 1 or not self.head.shift

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        if not self.needs_prefill:
            states = torch.cat(list(batch.states), -1)
            keys, values = prefill_keys_values(self.head, states, batch.shifted_tokens(), batch.positions)
            self.readers[0].write(keys, values, batch.slots)
        elif prefill is None:
            raise ValueError("A stand-alone draft, or one of several layers, cannot ingest a step without `prefill`.")
        else:
            prefill()

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        body = partial(draft_round, self.head, self.readers, steps=steps)
        return backend.capture(body, self._inputs.padding(size), [0] * size)

    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        return draft_round(self.head, self.readers, self._inputs.trimmed(host_lengths), host_lengths, steps)
