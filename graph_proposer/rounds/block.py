"""The round of a draft that proposes all its tokens in one pass."""

from collections.abc import Sequence
from functools import partial

import torch

from graph_proposer.attention.reader import Reader
from graph_proposer.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.draft.block_round import block_round, keys_values
from graph_proposer.draft.dflash import DFlash, DFlashWeights
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.rounds.base import Prefill, Round
from graph_proposer.rounds.inputs import InputBuffers


class BlockRound(Round):
    """It makes k drafts however few are wanted: the rows see each other, so a shorter block would draft otherwise."""

    needs_prefill = False

    def __init__(
        self,
        head: DFlash[DFlashWeights],
        readers: Sequence[Reader],
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None = None,
    ) -> None:
        self.head, self.readers, self.k, self.max_num_reqs, self.max_blocks = head, readers, k, max_num_reqs, max_blocks
        self._head, self._inputs = head, InputBuffers(head.weights, readers, k, max_num_reqs, max_blocks, window)

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        hidden = self.head.combine(torch.cat(list(batch.states), -1).to(self.head.weights.cos_sin.dtype)[None])
        layers = keys_values(self._head, hidden, batch.positions[None].int())
        for reader, (keys, values) in zip(self.readers, layers, strict=True):
            reader.write(keys[0], values[0], batch.slots)

    def fill(self, batch: Batch, size: int) -> HostLengths:
        return self._inputs.fill(batch, size)

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        return backend.capture(partial(block_round, self._head, self.readers), self._inputs.padding(size), [0] * size)

    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        return block_round(self._head, self.readers, self._inputs.trimmed(host_lengths), host_lengths)

    def write(self, outputs: RoundOutputs) -> None:
        for layer, reader in enumerate(self.readers):
            reader.write(outputs.keys[layer], outputs.values[layer], outputs.slots)
