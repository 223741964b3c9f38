"""One round of a block draft: a single pass that gives all k drafts, reads the cache and never writes it.

As in round.py, a request has `c` positions in the cache and `n` fresh ones that survived verification. The block's rows
sit at `c + n` onwards. They attend to the context, and to a tail of the fresh positions and the block itself. Only the
fresh positions are written afterwards, so a read needs no length but `c`, which the host knows.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.round.attention.layer import open_context
from graph_proposer.round.attention.reader import Context, Reader
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.base import Prefill, Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.projection import every_row


def block_round(
    head: DFlash[DFlashWeights], readers: Sequence[Reader], inputs: RoundInputs, host_lengths: list[int]
) -> RoundOutputs:
    """With one reader a layer."""
    k, operators, rotary = inputs.token_ids.shape[1] - 1, head.operators, head.layers[0].qkv.rotary
    fresh, anchors = operators.unpack(inputs, shift=1), inputs.next_tokens[:, None]
    context = Context(inputs.block_table, fresh.context_lens, host_lengths, num_layers=len(head.layers))
    hidden, tokens = head.combine(fresh.states), head.block_tokens(anchors, k)
    length, last_survivor = tokens.shape[1], fresh.ahead[0]
    positions = last_survivor + torch.arange(1, length + 1, device=tokens.device, dtype=torch.int32)
    at, shape = rotary.angles(positions), TailShape(fresh.num_visible, fresh.context_lens, room=length)

    x, residual = head.enter(tokens, hidden, positions)
    layers = zip(head.layers, head.weights.causal, readers, keys_values(head, hidden, fresh.positions), strict=True)
    written = []
    for depth, (block, causal, reader, (fresh_keys, fresh_values)) in enumerate(layers):
        if depth:
            x, residual = block.before_attention(x, residual)
        query, keys, values, _ = block.qkv.project(x, at, every_row, at)
        read = open_context(reader, context, block.weights.sliding_window, inputs.dropped)
        tail = operators.tail(fresh_keys, fresh_values, shape).extended(keys, head.scale(values))
        attended = tail.attend(query, read(query, positions), causal_drafts=causal)
        x, residual = block.after_attention(attended, residual)
        written.append((fresh_keys.flatten(0, 1), fresh_values.flatten(0, 1)))

    drafts, states = head.pick_block(head.leave(x, residual)[0][:, -k:].contiguous(), anchors, positions[:, :1])
    keys, values = (torch.stack(side) for side in zip(*written, strict=True))
    return RoundOutputs(drafts, keys, values, fresh.slots.flatten(), attended[:, -k:], states)


def keys_values(head: DFlash[DFlashWeights], hidden: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each layer's cache rows [num_reqs, length, kv_heads, dim], from what `head.combine` made of the target's states.

    They depend on no token and no other position, so at any depth a prompt needs no attention and no MLP.
    """
    at = head.layers[0].qkv.rotary.angles(positions)
    for block in head.layers:
        keys, values = block.qkv.keys_values(hidden, at)
        yield keys, head.scale(values)


class BlockRound(Round):
    """It makes k drafts however few are wanted: the rows see each other, so a shorter block would draft otherwise."""

    head: DFlash[DFlashWeights]

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        hidden = self.head.combine(torch.cat(list(batch.states), -1).to(self.head.weights.cos_sin.dtype)[None])
        layers = keys_values(self.head, hidden, batch.positions[None].int())
        for reader, (keys, values) in zip(self.readers, layers, strict=True):
            reader.write(keys[0], values[0], batch.slots)

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        return backend.capture(partial(block_round, self.head, self.readers), self._inputs.padding(size), [0] * size)

    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        return block_round(self.head, self.readers, self._inputs.trimmed(host_lengths), host_lengths)
