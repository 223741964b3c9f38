"""One round of drafting: k steps that read the cache and never write it.

A request has `c` committed positions in the cache. The target has just run up to k + 1 fresh ones, of which the first
`n` survived verification. Each step attends to the context (those `c`) and to the tail (the `n` fresh positions and
the ones drafted so far). So the round is a pure function with static shapes, and it is the whole graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.attention.layer import LayerAttention
from graph_proposer.attention.reader import Context, Reader
from graph_proposer.draft.head import Head
from graph_proposer.draft.projection import every_row
from graph_proposer.draft.weights import HeadWeights


class RoundInputs(NamedTuple):
    """A padded row has an empty context and an all-false mask; the rest of it is whatever an earlier batch left."""

    # The step's tokens, packed end to end as the target ran them, and stored with room for k + 1 a request.
    states: Tensor  # [num_reqs, k + 1, states_width]
    token_ids: Tensor  # [num_reqs, k + 1] int32
    slots: Tensor  # [num_reqs, k + 1] int32

    query_starts: Tensor  # [num_reqs] int32: where each request's tokens start among the packed ones
    next_tokens: Tensor  # [num_reqs] int64: the token after the last surviving position
    survived: Tensor  # [num_reqs, k + 1] bool: the tail's mask, true in the first n columns
    dropped: Tensor  # [num_reqs] int32: leading positions that a window has cut from the two below; otherwise 0
    context_lens: Tensor  # [num_reqs] int32: c, less those
    block_table: Tensor  # [num_reqs, max_blocks] int32


class RoundOutputs(NamedTuple):
    drafts: Tensor  # [num_reqs, k] int64, in the target's vocabulary; -1 past the last step
    # What the caller then writes to the cache.
    keys: Tensor  # [layers, num_reqs * (k + 1), kv_heads, dim], as is `values`
    values: Tensor
    slots: Tensor  # [num_reqs * (k + 1)]; -1 unless the position survived
    # What a check compares, since a draft alone cannot tell a tie from a fault.
    attended: Tensor  # [num_reqs, steps, heads, dim]: the last layer's attention
    states: Tensor  # [num_reqs, steps, hidden]: what each draft was picked from


class Fresh(NamedTuple):
    """The first step's input. Its length is k + 1, and one more without a shift, for the token just sampled."""

    tokens: Tensor  # [num_reqs, length]
    states: Tensor  # [num_reqs, length, states_width]
    positions: Tensor  # [num_reqs, length]
    visible: Tensor  # [num_reqs, length] bool
    last: Tensor  # [num_reqs, 1]: the last visible row, counted over the whole batch
    slots: Tensor  # [num_reqs, k + 1]

    def last_row(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1)[self.last]


def draft_round(
    head: Head[HeadWeights],
    readers: Sequence[Reader],
    inputs: RoundInputs,
    host_lengths: list[int],
    steps: int | None = None,
) -> RoundOutputs:
    """With one reader a layer. `steps` defaults to k."""
    k = inputs.survived.shape[1] - 1
    fresh = _unpack(inputs, head.shift)
    context = Context(inputs.block_table, inputs.context_lens, host_lengths, num_layers=len(head.blocks))
    layers = [
        (block, LayerAttention(reader, context, fresh.visible, block.weights.sliding_window, inputs.dropped))
        for block, reader in zip(head.blocks, readers, strict=True)
    ]

    tokens, hidden, positions = fresh.tokens, head.combine(fresh.states), fresh.positions
    drafts, attentions, states = [], [], []
    for step in range(steps or k):
        x, residual = head.enter(tokens, hidden, positions)
        angles = head.blocks[0].qkv.rotary.angles(positions)
        for depth, (block, attention) in enumerate(layers):
            if depth:
                x, residual = block.before_attention(x, residual)
            # In the last layer, the other fresh rows only have to give their keys and values.
            rows = fresh.last_row if step == 0 and depth == len(layers) - 1 else every_row
            query, keys, values, gate = block.qkv.project(x, angles, rows)
            positions = rows(positions)
            attended = attention(query, keys, values, positions)
            x, residual = block.after_attention(attended, rows(residual), gate)
        x, hidden = head.leave(x, residual)
        tokens = head.sampler(x, positions + head.shift, step) if head.sampler else head.pick(x)
        positions = positions + 1
        drafts.append(tokens)
        attentions.append(attended)
        states.append(x)

    if len(drafts) < k:
        drafts.append(tokens.new_full((len(tokens), k - len(drafts)), -1))
    keys, values = (_stack([layer.fresh[side][:, : k + 1].flatten(0, 1) for _, layer in layers]) for side in (0, 1))
    evidence = torch.cat(attentions, 1), torch.cat(states, 1)
    return RoundOutputs(torch.cat(drafts, 1), keys, values, fresh.slots.flatten(), *evidence)


def prefill_keys_values(
    head: Head[HeadWeights], states: Tensor, tokens: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The cache rows [num_tokens, kv_heads, dim] of any number of packed positions.

    In a head of one layer they depend on no other position, so a prompt needs no attention and no MLP.
    """
    x, _ = head.enter(tokens[None], head.combine(states[None]), positions[None])
    keys, values = head.blocks[0].qkv.keys_values(x, positions[None])
    return keys[0], values[0]


def _unpack(inputs: RoundInputs, shift: int) -> Fresh:
    num_reqs, width = inputs.survived.shape
    device, length = inputs.survived.device, width + 1 - shift
    columns = torch.arange(length, device=device)
    last = (inputs.survived.sum(1, keepdim=True) - shift).clamp(min=0)  # [num_reqs, 1]: the newest token's column

    def unpack(packed: Tensor, offsets: Tensor) -> Tensor:
        # Columns past a request's own tokens read a neighbour's, which the mask hides.
        return packed.flatten(0, 1)[(inputs.query_starts[:, None] + offsets).clamp(max=num_reqs * width - 1)]

    return Fresh(
        tokens=torch.where(columns < last, unpack(inputs.token_ids, columns + shift), inputs.next_tokens[:, None]),
        states=unpack(inputs.states, columns) if shift else inputs.states,
        positions=(inputs.dropped + inputs.context_lens)[:, None] + columns,
        visible=inputs.survived if shift else columns <= last,
        last=torch.arange(num_reqs, device=device)[:, None] * length + last,
        slots=torch.where(inputs.survived, unpack(inputs.slots, columns[:width]), -1),
    )


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]  # one layer needs no copy
