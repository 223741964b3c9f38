"""What the dispatcher and the self-check ask of a round."""

from collections.abc import Callable, Sequence
from typing import Protocol

from graph_proposer.attention.reader import Reader
from graph_proposer.batch import Batch
from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.draft.head import Head
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.draft.weights import HeadWeights

# Writes all of a step's keys and values. In a draft of several layers that takes attention over whole prompts, and the
# cache's owner has the kernels for it.
Prefill = Callable[[], object]


class Round(Protocol):
    head: Head[HeadWeights]
    readers: Sequence[Reader]  # one a layer
    k: int
    max_num_reqs: int
    max_blocks: int  # the width of a batch's block table
    needs_prefill: bool  # it cannot ingest by itself

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        """Write the keys and values of a step of any size."""

    def fill(self, batch: Batch, size: int) -> HostLengths:
        """Copy a batch of at most k + 1 tokens a request into the buffers, and pad it to `size` rows."""

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        """The graph over the first `size` rows of the buffers. It reads the cache and never writes it."""

    def run_eagerly(self, host_lengths: HostLengths, steps: int | None = None) -> RoundOutputs:
        """What the graph does, on what `fill` left in the buffers."""

    def write(self, outputs: RoundOutputs) -> None:
        """Store the fresh keys and values."""
