"""One round of drafting: k steps that read the cache and never write it.

A request has `c` committed positions in the cache. The target has just run up to k + 1 fresh ones, of which the first
`n` survived verification. Each step attends to the context (those `c`) and to the tail (the `n` fresh positions and
the ones drafted so far). So the round is a pure function with static shapes, and it is the whole graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.attention.reader import Context, Reader
from graph_proposer.attention.tail import Tail
from graph_proposer.draft.eagle3 import Eagle3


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
    drafts: Tensor  # [num_reqs, k] int64, in the target's vocabulary
    # What the caller then writes to the cache.
    keys: Tensor  # [num_reqs * (k + 1), kv_heads, dim]
    values: Tensor  # [num_reqs * (k + 1), kv_heads, dim]
    slots: Tensor  # [num_reqs * (k + 1)]; -1 unless the position survived


def draft_round(head: Eagle3, reader: Reader, inputs: RoundInputs, host_lengths: list[int]) -> RoundOutputs:
    num_reqs, width = inputs.survived.shape
    columns = torch.arange(width, device=inputs.survived.device)
    last = (inputs.survived.sum(1, keepdim=True) - 1).clamp(min=0)  # [num_reqs, 1]: n - 1

    def unpack(packed: Tensor, shift: int = 0) -> Tensor:
        # Columns past a request's own tokens read a neighbour's, which the mask hides.
        rows = (inputs.query_starts[:, None] + columns + shift).clamp(max=num_reqs * width - 1)
        return packed.flatten(0, 1)[rows]

    def last_row(x: Tensor) -> Tensor:
        return x.flatten(0, 1)[torch.arange(num_reqs, device=x.device)[:, None] * width + last]

    # Position p pairs the target's state at p with the token at p + 1.
    tokens = torch.where(columns < last, unpack(inputs.token_ids, shift=1), inputs.next_tokens[:, None])
    positions = (inputs.dropped + inputs.context_lens)[:, None] + columns
    x, residual = head.before_attention(tokens, head.combine(unpack(inputs.states)))
    query, keys, values = head.qkv(x, positions, last_row)
    residual, position = last_row(residual), last_row(positions)

    read_context = reader.open(Context(inputs.block_table, inputs.context_lens, host_lengths))
    tail = Tail.of_fresh(keys, values, inputs.survived)
    drafts: list[Tensor] = []
    while True:
        x, hidden = head.after_attention(tail.attend(query, read_context(query)), residual)
        drafts.append(head.pick(x))
        if len(drafts) == width - 1:
            break
        x, residual = head.before_attention(drafts[-1], hidden)
        query, key, value = head.qkv(x, position + len(drafts))
        tail = tail.extended(key, value)

    slots = torch.where(inputs.survived, unpack(inputs.slots), -1)
    return RoundOutputs(torch.cat(drafts, 1), keys.flatten(0, 1), values.flatten(0, 1), slots.flatten())


def prefill_keys_values(head: Eagle3, states: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cache rows [num_tokens, kv_heads, dim] of any number of packed positions.

    In a head of one layer they depend on no other position, so a prompt needs no attention and no MLP.
    """
    x, _ = head.before_attention(tokens[None], head.combine(states[None]))
    keys, values = head.qkv.keys_values(x, positions[None])
    return keys[0], values[0]
