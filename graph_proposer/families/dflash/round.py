"""The round of a block draft: a single pass that gives all k drafts.

As in round/stepwise.py, a request has `c` positions in the cache and `n` fresh ones that survived verification. The
block's rows sit at `c + n` onwards. They attend to the context, and to a tail of the fresh positions and the block
itself. Only the fresh positions are written afterwards, so a read needs no length but `c`, which the host knows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.round.attention.tail import TailShape
from graph_proposer.round.base import Round, RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.observer import Observer
from graph_proposer.round.projection import every_row


class BlockRound(Round):
    head: DFlash[DFlashWeights]

    def draft(self, inputs: RoundInputs, host_lengths: list[int], steps: int, observer: Observer) -> RoundOutputs:
        """Returns a whole block whatever `steps` is. The rows see each other, so fewer would draft differently."""
        head, k = self.head, self.head_steps
        fresh = head.operators.unpack(inputs, shift=1)
        reads = self._open_contexts(inputs, fresh, host_lengths)
        anchors = inputs.next_tokens[:, None]
        hidden = observer.rounded(head.combine(fresh.states))
        tokens = head.block_tokens(anchors, k)  # [num_reqs, length]
        length = tokens.shape[1]
        last_survivor = fresh.ahead[0]
        positions = last_survivor + torch.arange(1, length + 1, device=tokens.device, dtype=torch.int32)
        at = head.layers[0].qkv.rotary.angles(positions)
        shape = TailShape(fresh.num_visible, fresh.context_lens, room=length)

        x, residual = observer.rounded(head.enter(tokens, hidden, positions))
        fresh_rows = self._keys_values(hidden, fresh.positions)
        keys_to_write, values_to_write = [], []
        for layer, read, (fresh_keys, fresh_values) in zip(head.layers, reads, fresh_rows, strict=True):
            if layer.index > 0:
                x, residual = observer.rounded(layer.before_attention(x, residual))
            query, keys, values, gate = layer.project(x, at, every_row, at, observer)
            tail = head.operators.tail(fresh_keys, fresh_values, shape).extended(keys, head.scale_values(values))
            attended = tail.attend(query, read(query, positions), causal_drafts=head.weights.causal[layer.index])
            x, residual = layer.after_attention(attended, residual, gate, observer)
            keys_to_write.append(fresh_keys.flatten(0, 1))
            values_to_write.append(fresh_values.flatten(0, 1))

        x, _ = head.leave(x, residual, observer)
        drafts, states = head.pick_block(x[:, -k:].contiguous(), anchors, positions[:, :1], observer)
        keys, values = torch.stack(keys_to_write), torch.stack(values_to_write)
        return RoundOutputs(drafts, keys, values, self._slots_to_write(inputs, fresh), attended[:, -k:], states)

    def cache_rows(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        states = torch.cat(list(batch.states), -1).to(self.head.weights.dtype)
        for keys, values in self._keys_values(self.head.combine(states[None]), batch.positions[None].int()):
            yield keys[0], values[0]

    def _keys_values(self, hidden: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each layer's cache rows [num_reqs, length, kv_heads, dim], given the combined states of the target.

        The rows depend on no token and no other position, so at any depth a prompt needs no attention and no MLP.
        """
        at = self.head.layers[0].qkv.rotary.angles(positions)
        for layer in self.head.layers:
            keys, values = layer.qkv.keys_values(hidden, at)
            yield keys, self.head.scale_values(values)
