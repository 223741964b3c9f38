"""What the dispatcher and the self-check ask of a round, and what all kinds do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.round.head import Head
from graph_proposer.round.loop import RoundOutputs
from graph_proposer.round.weights import HeadWeights
from graph_proposer.round.inputs import InputBuffers

# Writes all of a step's keys and values. In a draft of several layers that takes attention over whole prompts, and the
# cache's owner has the kernels for it.
Prefill = Callable[[], object]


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
