"""The fixed buffers that a round reads its batch from. They are the same for every kind of round."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from graph_proposer.capture.backend import HostLengths
from graph_proposer.capture.buffers import StaticBuffers
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.attention.sliding import SlidingWindow
from graph_proposer.round.attention.window import Window
from graph_proposer.round.batch import Batch, Paging
from graph_proposer.round.copies import copy_together
from graph_proposer.round.fresh import RoundInputs
from graph_proposer.round.weights import HeadWeights

MAX_SLOTS = 2**31  # the buffers hold them as int32


class InputBuffers:
    @torch.inference_mode()
    def __init__(
        self,
        weights: HeadWeights,
        readers: Sequence[Reader],
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None,
        num_groups: int = 1,
    ) -> None:
        self._block_size = readers[0].block_size
        if (slots := max(len(reader.keys) for reader in readers) * self._block_size) > MAX_SLOTS:
            raise ValueError(f"The draft's KV cache has {slots} slots, and the limit is {MAX_SLOTS}. Make it smaller.")
        self._window = None if window is None else Window(window, self._block_size)

        table_width = min(max_blocks, self._window.max_blocks) if self._window else max_blocks
        zeros = partial(torch.zeros, device=weights.cos_sin.device, dtype=torch.int32)
        self._buffers = StaticBuffers(
            RoundInputs(
                states=zeros(max_num_reqs, k + 1, weights.states_width or 1, dtype=weights.dtype),
                token_ids=zeros(max_num_reqs, k + 1),
                slots=zeros(max_num_reqs, k + 1),
                spans=zeros(max_num_reqs, 4),
                next_tokens=zeros(max_num_reqs, dtype=torch.int64),
                dropped=zeros(max_num_reqs),
                block_table=zeros(max_num_reqs, table_width),
            )
        )
        whole = self._buffers.rows(max_num_reqs)
        self._packed = [x.flatten(0, 1) for x in (whole.states, whole.token_ids, whole.slots)]
        self._no_spans = torch.zeros_like(whole.spans)
        self._other_groups = [
            StaticBuffers(Paging(zeros(max_num_reqs, k + 1), zeros(max_num_reqs, table_width)))
            for _ in range(num_groups - 1)
        ]
        for buffers, size in product(self._other_groups, range(1, max_num_reqs + 1)):
            buffers.rows(size)  # now, since a slice that is first made in a trace would be kept as the trace's own
        # For each layer. A window that no context can outgrow hides nothing.
        sizes = [layer.sliding_window for layer in weights.layers]
        longest = max_blocks * self._block_size + 2 * k + 2
        self.sliding_windows = [
            SlidingWindow(size, k, self._block_size) if size and size < longest else None for size in sizes
        ]
        self._captured_sizes: set[int] = set()
        self._before_replay = dict.fromkeys(
            (reader.before_replay, sliding)
            for reader, sliding in zip(readers, self.sliding_windows, strict=True)
            if reader.before_replay
        )

    def fill(self, batch: Batch, size: int) -> HostLengths:
        """Returns the context lengths of the padded batch. It only copies: arithmetic in the graph costs no launch."""
        num_reqs = batch.seq_lens.shape[0]
        num_tokens = batch.token_ids.shape[0]
        inputs = self._buffers.rows(num_reqs)
        states, token_ids, slots = self._packed
        if batch.states:
            torch.cat(list(batch.states), -1, out=states[:num_tokens])
        torch.stack([batch.query_starts, batch.query_ends, batch.seq_lens, batch.num_rejected], 1, out=inputs.spans)
        copies = [
            (token_ids[:num_tokens], batch.token_ids),
            (slots[:num_tokens], batch.slots),
            (inputs.next_tokens, batch.next_tokens),
        ]

        host_lengths = batch.progress.context_lens
        if self._window is not None:
            inputs.dropped.copy_(self._window.dropped(batch.context_lens()))
            host_lengths = host_lengths - self._window.dropped(host_lengths)
        copies.append((inputs.block_table, self._remaining(batch.block_table, inputs.dropped)))
        for group, buffers in enumerate(self._other_groups, start=1):
            paging, into = batch.paging(group), buffers.rows(num_reqs)
            copies.append((into.slots.view(-1)[:num_tokens], paging.slots))
            copies.append((into.block_table, self._remaining(paging.block_table, inputs.dropped)))
        if size > num_reqs:
            copies.append((self._buffers.rows(size).spans[num_reqs:], self._no_spans[: size - num_reqs]))
        copy_together(copies)
        if self._before_replay and size in self._captured_sizes:
            lengths = batch.context_lens() if self._window is None else inputs.context_lens()
            for prepare, sliding in self._before_replay:
                prepare(sliding.common_lengths(lengths) if sliding else lengths, size)
        real_lengths: HostLengths = host_lengths.tolist()
        return real_lengths + [0] * (size - num_reqs)

    def _remaining(self, block_table: Tensor, dropped: Tensor) -> Tensor:
        return block_table if self._window is None else self._window.table(block_table, dropped)

    def by_group(self, inputs: RoundInputs) -> list[RoundInputs]:
        """Returns `inputs` with each cache group's slots and block table, starting with their own."""
        num_reqs, width = inputs.block_table.shape
        others = (buffers.rows(num_reqs) for buffers in self._other_groups)
        return [
            inputs,
            *(inputs._replace(slots=each.slots, block_table=each.block_table[:, :width]) for each in others),
        ]

    def padding(self, size: int) -> RoundInputs:
        """Returns the inputs for a capture: only padded rows, which read nothing but the null block."""
        self._captured_sizes.add(size)
        buffers = self._buffers.rows(size)
        buffers.spans.zero_()
        for group in self.by_group(buffers):
            group.block_table.zero_()
        return buffers

    def trimmed(self, host_lengths: HostLengths) -> RoundInputs:
        """Returns the inputs for an eager run: what `fill` left in the buffers."""
        inputs = self._buffers.rows(len(host_lengths))
        # No shape is fixed here, so the table can end where the longest context does. Under a window it cannot: the
        # host's length is an upper bound, which may have dropped one block more than the true length does.
        if self._window is None:
            inputs = inputs._replace(block_table=inputs.block_table[:, : max(host_lengths) // self._block_size + 1])
        return inputs
