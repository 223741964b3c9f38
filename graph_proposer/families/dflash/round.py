"""The round of a draft that proposes all its tokens in one pass."""

from functools import partial

import torch

from graph_proposer.round.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.families.dflash.loop import block_round, keys_values
from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.round.loop import RoundOutputs
from graph_proposer.round.base import Prefill, Round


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
