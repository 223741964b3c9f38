"""The fixed buffers that a round reads its batch from. They are the same for every kind of round."""

from collections.abc import Sequence
from functools import partial

import torch

from graph_proposer.capture.backend import HostLengths
from graph_proposer.capture.buffers import StaticBuffers
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.attention.window import Window
from graph_proposer.round.batch import Batch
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
    ) -> None:
        self._block_size = readers[0].block_size
        if (slots := len(readers[0].keys) * self._block_size) > MAX_SLOTS:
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
        self._before_replay = {reader.before_replay for reader in readers if reader.before_replay}

    def fill(self, batch: Batch, size: int) -> HostLengths:
        """Returns the context lengths of the padded batch. It only copies: arithmetic in the graph costs no launch."""
        num_reqs = batch.seq_lens.shape[0]
        num_tokens = batch.token_ids.shape[0]
        inputs = self._buffers.rows(num_reqs)
        states, token_ids, slots = self._packed
        if batch.states:
            torch.cat(list(batch.states), -1, out=states[:num_tokens])
        token_ids[:num_tokens] = batch.token_ids
        slots[:num_tokens] = batch.slots
        torch.stack([batch.query_starts, batch.query_ends, batch.seq_lens, batch.num_rejected], 1, out=inputs.spans)
        inputs.next_tokens.copy_(batch.next_tokens)

        host_lengths = batch.progress.context_lens
        if self._window is None:
            inputs.block_table.copy_(batch.block_table)
        else:
            inputs.dropped.copy_(self._window.dropped(batch.context_lens()))
            inputs.block_table.copy_(self._window.table(batch.block_table, inputs.dropped))
            host_lengths = host_lengths - self._window.dropped(host_lengths)
        if size > num_reqs:
            self._buffers.rows(size).spans[num_reqs:].zero_()
        for prepare in self._before_replay:
            prepare(batch.context_lens() if self._window is None else inputs.context_lens(), size)
        real_lengths: HostLengths = host_lengths.tolist()
        return real_lengths + [0] * (size - num_reqs)

    def padding(self, size: int) -> RoundInputs:
        """Returns the inputs for a capture: only padded rows, which read nothing but the null block."""
        buffers = self._buffers.rows(size)
        buffers.spans.zero_()
        buffers.block_table.zero_()
        return buffers

    def trimmed(self, host_lengths: HostLengths) -> RoundInputs:
        """Returns the inputs for an eager run: what `fill` left in the buffers."""
        inputs = self._buffers.rows(len(host_lengths))
        # No shape is fixed here, so the table can end where the longest context does. Under a window it cannot: the
        # host's length is an upper bound, which may have dropped one block more than the true length does.
        if self._window is None:
            inputs = inputs._replace(block_table=inputs.block_table[:, : max(host_lengths) // self._block_size + 1])
        return inputs
