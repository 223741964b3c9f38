"""Made-up batches over a few borrowed blocks of the cache, for rounds that no request asked for."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.reader import QuantizedReader, Reader
from graph_proposer.round.attention.state import Progress
from graph_proposer.round.base import Round
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.picks import Picks


class Probes:
    """Only the cache's first `num_blocks` blocks are touched. A longer context uses the same blocks again."""

    def __init__(self, round: Round, picks: Picks, num_blocks: int, max_context: int) -> None:
        reader = round.readers[0]
        self.round = round
        self._picks = picks
        self._weights = round.head.weights
        self._device = self._weights.cos_sin.device
        self._block_size = reader.block_size
        self._num_blocks = min(num_blocks, len(reader.keys), round.max_blocks)
        self._generator = torch.Generator().manual_seed(0)  # so that every rank draws the same
        # For each layer, a reader of the same rows with no rounding.
        self.plain_readers = [self._plain(each) for each in round.readers]
        self.capacity = self._num_blocks * self._block_size  # the positions that the borrowed blocks hold
        # This leaves room for the fresh positions and the drafted ones.
        self.max_context = max(0, min(max_context, round.max_blocks * self._block_size) - 2 * (round.k + 1))

    def on(self, head: Head[HeadWeights], window: int | None, readers: Sequence[Reader] = ()) -> "Probes":
        """Returns probes over the same blocks, for a new round of the same kind that takes one request."""
        round = self.round
        other = copy(self)
        other.round = type(round)(
            head,
            readers or round.readers,
            k=round.k,
            head_steps=round.head_steps,
            max_num_reqs=1,
            max_blocks=round.max_blocks,
            window=window,
        )
        return other

    def on_plain_cache(self, window: int | None) -> "Probes":
        """Returns probes whose round reads no quantized cache, whose rounding would hide a fault in the maths."""
        is_plain = self.plain_readers == list(self.round.readers)
        return self if is_plain else self.on(self.round.head, window, self.plain_readers)

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Restores the cache's blocks afterwards, and whatever else belongs to real requests."""
        with ExitStack() as stack:
            for reader in self.round.readers:
                stack.enter_context(reader.borrowing(self._num_blocks))
            stack.enter_context(self._picks.made_up_requests())
            yield

    def first_in_memory_of(self, layer: int) -> int:
        """Returns the first layer that has this layer's memory, and so has the same context in a probe.

        Layers of different cache groups may share their memory, since vLLM never gives two groups the same block.
        """
        addresses = [reader.keys.data_ptr() for reader in self.round.readers]
        return addresses.index(addresses[layer])

    def write_context(self, keys: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Repeats each layer's rows [positions, kv_heads, dim] to fill the context of a batch's first request."""
        positions = torch.arange(self.capacity)
        blocks = self._table(num_reqs=1)[0, positions // self._block_size]
        slots = (blocks * self._block_size + positions % self._block_size).to(self._device)
        rows = (positions % len(keys[0])).to(self._device)
        for reader, plain, key, value in zip(self.round.readers, self.plain_readers, keys, values, strict=True):
            if isinstance(reader, QuantizedReader):
                limits = reader.largest_values().to(value)  # they were calibrated on real text, and this is noise
                value = value.clamp(-limits, limits)
                plain.write(key[rows], value[rows], slots)
            reader.write(key[rows], value[rows], slots)

    def write_drafts_own_context(self) -> None:
        """Fills the blocks with keys and values that the draft has made. Attention over noise would be unrealistic."""
        round = self.round
        runs = [round.run_eagerly(round.fill(self.batch([0], [round.k + 1]), size=1), steps=1) for _ in range(3)]
        # A probe may have overflowed.
        keys = torch.cat([run.keys for run in runs], 1).nan_to_num(0, 0, 0)
        values = torch.cat([run.values for run in runs], 1).nan_to_num(0, 0, 0)
        self.write_context(keys.unbind(), values.unbind())

    def batch(self, contexts: Sequence[int], survivors: Sequence[int], scale: int = 1) -> Batch:
        """Returns rows of k + 1 random tokens and states. Their slots are only compared, and are never written."""
        num_reqs = len(contexts)
        width = self.round.k + 1
        self._picks.next_probe(num_reqs)
        tokens, states = self._random_text(num_reqs * width)
        next_tokens, _ = self._random_text(num_reqs)
        context_lens = np.array(contexts, np.int32)
        query_lens = np.full(num_reqs, width, np.int32)

        def tensor(array: ArrayLike) -> Tensor:
            return torch.tensor(array, dtype=torch.int32, device=self._device)

        return Batch(
            states=[states * scale] if self._weights.states_width else [],
            token_ids=tokens.int(),
            positions=tensor(context_lens[:, None] + np.arange(width)).flatten().long(),
            slots=torch.arange(len(tokens), device=self._device) % self._block_size,
            query_starts=tensor(query_lens.cumsum() - width),
            query_ends=tensor(query_lens.cumsum()),
            seq_lens=tensor(context_lens + width),
            num_rejected=tensor(width - np.array(survivors)),
            next_tokens=next_tokens,
            block_table=self._table(num_reqs).to(self._device),
            progress=Progress(query_lens, context_lens, prompt_lens=context_lens, all_decode=True),
        )

    def _plain(self, reader: Reader) -> Reader:
        if not isinstance(reader, QuantizedReader):
            return reader
        shape = 2, self._num_blocks, self._block_size, *reader.largest_values().shape
        keys, values = torch.zeros(shape, dtype=self._weights.dtype, device=self._device)
        return GatherReader(keys, values)

    def _random_text(self, length: int) -> tuple[Tensor, Tensor]:
        """Returns tokens [length], and states [length, states_width]."""
        tokens = torch.randint(self._weights.vocab_size, (length,), generator=self._generator)
        states = torch.randn(length, self._weights.states_width, generator=self._generator)
        return tokens.to(self._device), states.to(self._device, self._weights.dtype)

    def _table(self, num_reqs: int) -> Tensor:
        # The blocks run backwards and differ in each row, so a graph that kept the table of its capture reads others.
        entries = torch.arange(num_reqs)[:, None] + torch.arange(self.round.max_blocks)
        return (self._num_blocks - 1 - entries % self._num_blocks).int()
