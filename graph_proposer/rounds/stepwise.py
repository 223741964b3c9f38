"""The round of a draft that takes one step a token."""

from collections.abc import Sequence
from functools import partial

import torch

from graph_proposer.attention.reader import Reader
from graph_proposer.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.draft.head import Head
from graph_proposer.draft.round import RoundOutputs, draft_round, prefill_keys_values
from graph_proposer.draft.weights import HeadWeights
from graph_proposer.rounds.base import Prefill, Round
from graph_proposer.rounds.inputs import InputBuffers


class StepwiseRound(Round):
    def __init__(
        self,
        head: Head[HeadWeights],
        readers: Sequence[Reader],
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None = None,
    ) -> None:
        self.head, self.readers, self.k, self.max_num_reqs, self.max_blocks = head, readers, k, max_num_reqs, max_blocks
        self.needs_prefill = len(readers) > 1 or not head.shift
        self._inputs = InputBuffers(head.weights, readers, k, max_num_reqs, max_blocks, window)

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        if not self.needs_prefill:
            states = torch.cat(list(batch.states), -1)
            keys, values = prefill_keys_values(self.head, states, batch.shifted_tokens(), batch.positions)
            self.readers[0].write(keys, values, batch.slots)
        elif prefill is None:
            raise ValueError("A stand-alone draft, or one of several layers, cannot ingest a step without `prefill`.")
        else:
            prefill()

    def fill(self, batch: Batch, size: int) -> HostLengths:
        return self._inputs.fill(batch, size)

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        body = partial(draft_round, self.head, self.readers, steps=steps)
        return backend.capture(body, self._inputs.padding(size), [0] * size)

    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        return draft_round(self.head, self.readers, self._inputs.trimmed(host_lengths), host_lengths, steps)

    def write(self, outputs: RoundOutputs) -> None:
        for layer, reader in enumerate(self.readers):
            reader.write(outputs.keys[layer], outputs.values[layer], outputs.slots)
