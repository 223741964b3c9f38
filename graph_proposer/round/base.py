"""What all kinds of round share: their input buffers, their outputs, and how they are captured or run eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from graph_proposer.capture.backend import Backend, HostLengths, Replay
from graph_proposer.round.attention.layer import open_whole
from graph_proposer.round.attention.reader import Context, Reader
from graph_proposer.round.attention.sliding import ReadAt, SlidingContext, SlidingWindow
from graph_proposer.round.batch import Batch
from graph_proposer.round.fresh import Fresh, RoundInputs
from graph_proposer.round.head import Head
from graph_proposer.round.inputs import InputBuffers
from graph_proposer.round.observer import UNOBSERVED, Observer
from graph_proposer.round.weights import HeadWeights

# Writes the keys and values of a whole batch. In a draft of several layers that takes attention over whole prompts,
# and the cache's owner has the kernels for it.
Prefill = Callable[[], object]


class RoundOutputs(NamedTuple):
    drafts: Tensor  # [num_reqs, head_steps] int64, in the target's vocabulary; -1 past the last step
    # The caller writes these to the cache.
    keys: Tensor  # [layers, num_reqs * (k + 1), kv_heads, dim], as is `values`
    values: Tensor
    slots: Tensor  # [cache groups * num_reqs * (k + 1)]; -1 unless the position survived verification
    # The self-check compares these, since drafts alone cannot tell a tie from a fault.
    attended: Tensor  # [num_reqs, steps, heads, dim]: the last layer's attention
    states: Tensor  # [num_reqs, steps, hidden]: what each draft was picked from


# Runs a round eagerly on the batch that its buffers hold.
EagerRun = Callable[[Observer], RoundOutputs]


class Round(ABC):
    """A kind of round implements `draft` and `ingest`."""

    def __init__(
        self,
        head: Head[HeadWeights],
        readers: Sequence[Reader],  # one for each layer
        *,
        k: int,
        max_num_reqs: int,
        max_blocks: int,  # the width of a batch's block table
        head_steps: int | None = None,  # the most drafts that it makes, if fewer than the k that the target verifies
        window: int | None = None,
        cache_groups: Sequence[int] = (),  # each layer's, numbered from the first layer's on. By default all share one
    ) -> None:
        self.head = head
        self.readers = readers
        self.k = k
        self.head_steps = head_steps or k
        self.max_num_reqs = max_num_reqs
        self.max_blocks = max_blocks
        self.cache_groups = cache_groups or [0] * len(readers)
        self._num_groups = max(self.cache_groups) + 1
        self._inputs = InputBuffers(head.weights, readers, k, max_num_reqs, max_blocks, window, self._num_groups)

    @abstractmethod
    def draft(self, inputs: RoundInputs, host_lengths: list[int], steps: int, observer: Observer) -> RoundOutputs:
        """Returns at least `steps` drafts for each row. It is a pure function: it reads the cache, and never writes."""

    @abstractmethod
    def cache_rows(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each layer's keys and values [num_tokens, kv_heads, dim]. It is not called if `needs_prefill`."""

    def ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        """Writes the keys and values of a batch of any size to the cache."""
        if not self.needs_prefill:
            for reader, group, rows in zip(self.readers, self.cache_groups, self.cache_rows(batch), strict=True):
                reader.write(*rows, batch.paging(group).slots)
        elif prefill is None:
            raise ValueError("A stand-alone draft, or one of several layers, cannot ingest a step without `prefill`.")
        else:
            prefill()

    @property
    def needs_prefill(self) -> bool:
        """Whether `ingest` has to be given a `prefill`."""
        return False

    def token_counts(self, num_reqs: int) -> list[int]:
        """Returns the numbers of tokens that the MLPs run on. Layers before the last run on every fresh position."""
        is_deep = len(self.readers) > 1
        return [num_reqs, num_reqs * (self.k + 2 - self.head.shift)] if is_deep else [num_reqs]

    def fill(self, batch: Batch, size: int) -> HostLengths:
        """Copies a batch of at most k + 1 tokens a request into the buffers, and pads it to `size` rows."""
        return self._inputs.fill(batch, size)

    def capture(self, backend: Backend, size: int, steps: int) -> Replay:
        """Returns the graph of `draft` over the first `size` rows of the buffers."""
        function = partial(self.draft, steps=steps, observer=UNOBSERVED)
        return backend.capture(function, self._inputs.padding(size), [0] * size)

    def run_eagerly(
        self, host_lengths: HostLengths, steps: int | None = None, observer: Observer = UNOBSERVED
    ) -> RoundOutputs:
        """Returns what the graph would, for the batch that `fill` left in the buffers. `steps` defaults to all."""
        return self.draft(self._inputs.trimmed(host_lengths), host_lengths, steps or self.head_steps, observer)

    def write(self, outputs: RoundOutputs) -> None:
        """Stores the fresh keys and values in the cache."""
        slots = outputs.slots.chunk(self._num_groups)
        for layer, reader in enumerate(self.readers):
            reader.write(outputs.keys[layer], outputs.values[layer], slots[self.cache_groups[layer]])

    def _open_contexts(self, inputs: RoundInputs, fresh: Fresh, host_lengths: list[int]) -> list[ReadAt]:
        """Returns each layer's read of its context. What layers can share is worked out once."""
        contexts = [
            Context(group.block_table, fresh.context_lens, host_lengths, num_layers=len(self.readers))
            for group in self._inputs.by_group(inputs)
        ]

        @cache
        def sliding(group: int, window: SlidingWindow) -> SlidingContext:
            return self.head.operators.sliding_context(contexts[group], window, inputs.dropped)

        return [
            sliding(group, window).open(reader) if window else open_whole(reader, contexts[group])
            for reader, group, window in zip(self.readers, self.cache_groups, self._inputs.sliding_windows, strict=True)
        ]

    def _slots_to_write(self, inputs: RoundInputs, fresh: Fresh) -> Tensor:
        """Returns `RoundOutputs.slots`. The slots do not depend on the shift, and with none no states are copied."""
        others = [self.head.operators.unpack(group, shift=0).slots for group in self._inputs.by_group(inputs)[1:]]
        return (torch.cat([fresh.slots, *others]) if others else fresh.slots).flatten()
