"""Made-up batches over a few borrowed cache blocks, for rounds that no request asked for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

import numpy as np
import torch
from torch import Tensor

from graph_proposer.round.attention.state import Progress
from graph_proposer.round.base import Round
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.picks import Picks


class Probes:
    """Only the cache's first `num_blocks` blocks are touched. Longer contexts go round them again."""

    def __init__(self, round: Round, picks: Picks, num_blocks: int, max_context: int) -> None:
        self.round, self._weights, reader = round, round.head.weights, round.readers[0]
        self._picks = picks
        self._device, self._block_size = self._weights.cos_sin.device, reader.block_size
        self._num_blocks = min(num_blocks, len(reader.keys), round.max_blocks)
        self.capacity = self._num_blocks * self._block_size
        self.max_context = max(0, min(max_context, round.max_blocks * self._block_size) - 2 * round.k - 2)
        self._generator = torch.Generator().manual_seed(0)  # so that every rank draws the same

    def on(self, head: Head[HeadWeights], window: int | None) -> "Probes":
        """Over the same blocks, with a round of the same kind for one request."""
        other, round = copy(self), self.round
        kind = type(round)
        other.round = kind(head, round.readers, k=round.k, max_num_reqs=1, max_blocks=round.max_blocks, window=window)
        return other

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Puts back the cache's blocks afterwards, and whatever else belongs to real requests."""
        blocks = [cache[: self._num_blocks] for each in self.round.readers for cache in (each.keys, each.values)]
        saved = [part.clone() for part in blocks]
        try:
            with self._picks.made_up_requests():
                yield
        finally:
            for part, original in zip(blocks, saved, strict=True):
                part.copy_(original)

    def write_context(self, keys: Sequence[Tensor] | Tensor, values: Sequence[Tensor] | Tensor) -> None:
        """Each layer's [positions, kv_heads, dim], from position 0 of a batch's first row, repeated to fill up."""
        positions = torch.arange(self.capacity)
        slots = self._table(1)[0, positions // self._block_size] * self._block_size
        slots, rows = (x.to(self._device) for x in (slots + positions % self._block_size, positions % len(keys[0])))
        for reader, key, value in zip(self.round.readers, keys, values, strict=True):
            reader.write(key[rows], value[rows], slots)

    def text(self, length: int) -> tuple[Tensor, Tensor]:
        """Random tokens [length], and states [length, states_width]."""
        tokens = torch.randint(self._weights.vocab_size, (length,), generator=self._generator)
        states = torch.randn(length, self._weights.states_width, generator=self._generator)
        return tokens.to(self._device), states.to(self._weights.cos_sin)

    def batch(self, contexts: Sequence[int], survivors: Sequence[int], scale: int = 1) -> Batch:
        """Rows of k + 1 random tokens and states. Their slots are only compared, and nothing is written to them."""
        num_reqs, width = len(contexts), self.round.k + 1
        self._picks.next_probe(num_reqs)
        tokens, states = self.text(num_reqs * width)
        lengths, widths = np.array(contexts, np.int32), np.full(num_reqs, width, np.int32)

        def tensor(array: object) -> Tensor:
            return torch.tensor(array, dtype=torch.int32, device=self._device)

        return Batch(
            states=[states * scale] if self._weights.states_width else [],
            token_ids=tokens.int(),
            positions=tensor(lengths[:, None] + np.arange(width)).flatten().long(),
            slots=torch.arange(len(tokens), device=self._device) % self._block_size,
            query_starts=tensor(widths.cumsum() - width),
            query_ends=tensor(widths.cumsum()),
            seq_lens=tensor(lengths + width),
            num_rejected=tensor(width - np.array(survivors)),
            next_tokens=self.text(num_reqs)[0],
            block_table=self._table(num_reqs).to(self._device),
            progress=Progress(widths, lengths, lengths, all_decode=True),
        )

    def _table(self, num_reqs: int) -> Tensor:
        # Backwards and different in each row: a graph that kept the table of its capture reads other blocks.
        entries = torch.arange(num_reqs)[:, None] + torch.arange(self.round.max_blocks)
        return (self._num_blocks - 1 - entries % self._num_blocks).int()
