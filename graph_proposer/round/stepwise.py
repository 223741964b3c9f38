"""The round of a draft that takes one step a token."""

from functools import partial

import torch

from graph_proposer.round.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.round.loop import RoundOutputs, draft_round, prefill_keys_values
from graph_proposer.round.base import Prefill, Round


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
