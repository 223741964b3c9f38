"""What the dispatcher and the self-check ask of a round, and what all kinds do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.inputs import InputBuffers
from graph_proposer.round.weights import HeadWeights

# Writes all of a step's keys and values. In a draft of several layers that takes attention over whole prompts, and the
# cache's owner has the kernels for it.
Prefill = Callable[[], object]


class RoundOutputs(NamedTuple):
    drafts: Tensor  # [num_reqs, k] int64, in the target's vocabulary; -1 past the last step
    # What the caller then writes to the cache.
    keys: Tensor  # [layers, num_reqs * (k + 1), kv_heads, dim], as is `values`
    values: Tensor
    slots: Tensor  # [num_reqs * (k + 1)]; -1 unless the position survived
    # What a check compares, since a draft alone cannot tell a tie from a fault.
    attended: Tensor  # [num_reqs, steps, heads, dim]: the last layer's attention
    states: Tensor  # [num_reqs, steps, hidden]: what each draft was picked from


class Round(ABC):
    def __init__(
        self,
        head: Head[HeadWeights],
        readers: Sequence[Reader],  # one a layer
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,  # the width of a batch's block table
        window: int | None = None,
    ) -> None:
        self.head, self.readers, self.k, self.max_num_reqs, self.max_blocks = head, readers, k, max_num_reqs, max_blocks
        self._inputs = InputBuffers(head.weights, readers, k, max_num_reqs, max_blocks, window)

    @property
    def needs_prefill(self) -> bool:
        """It cannot ingest by itself."""
        return False

    def token_counts(self, num_reqs: int) -> list[int]:
        """Returns the numbers of tokens that its MLPs run on. Only an earlier layer runs on every fresh position."""
        is_deep = len(self.readers) > 1
        return [num_reqs, num_reqs * (self.k + 2 - self.head.shift)] if is_deep else [num_reqs]

    @abstractmethod
    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        """Write the keys and values of a step of any size."""

    def fill(self, batch: Batch, size: int) -> HostLengths:
        """Copy a batch of at most k + 1 tokens a request into the buffers, and pad it to `size` rows."""
        return self._inputs.fill(batch, size)

    @abstractmethod
    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        """The graph over the first `size` rows of the buffers. It reads the cache and never writes it."""

    @abstractmethod
    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        """What the graph does, on what `fill` left in the buffers."""

    def write(self, outputs: RoundOutputs) -> None:
        """Store the fresh keys and values."""
        for layer, reader in enumerate(self.readers):
            reader.write(outputs.keys[layer], outputs.values[layer], outputs.slots)
