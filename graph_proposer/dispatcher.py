"""Batch -> attention state -> bucket -> filled buffers -> one replay, or eager work with a reason."""

from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from capture.backend import Backend, Replay
from capture.buckets import select_bucket
from capture.buffers import StaticBuffers
from graph_proposer.attention.reader import Reader
from graph_proposer.attention.state import AttentionState, Progress, classify
from graph_proposer.attention.window import Window
from graph_proposer.batch import Batch
from graph_proposer.draft.eagle3 import Eagle3
from graph_proposer.draft.round import RoundInputs, draft_round, prefill_keys_values


class Fallback(Enum):
    """Why a propose did eager work. The values are metric labels."""

    NO_GRAPHS = "no_graphs"
    OVERSIZE_BATCH = "oversize_batch"
    PREFILL = "prefill"
    CHUNKED_PREFILL = "chunked_prefill"
    MIXED_BATCH = "mixed_batch"
    NO_DRAFTS = "no_drafts"


class Plan(NamedTuple):
    state: AttentionState
    ingest: bool  # write the step's keys and values eagerly, at their real size
    draft: bool
    bucket: int | None  # the graph that runs the k steps, if one does
    fallback: Fallback | None


def _prefill_reason(state: AttentionState, progress: Progress) -> Fallback:
    if state is not AttentionState.ChunkedPrefill:
        return Fallback.PREFILL
    return Fallback.MIXED_BATCH if progress.is_mixed else Fallback.CHUNKED_PREFILL


class Dispatcher:
    def __init__(
        self, head: Eagle3, reader: Reader, k: int, max_num_reqs: int, max_blocks: int, window: int | None = None
    ) -> None:
        self._head, self._reader, self._k = head, reader, k
        self._window = None if window is None else Window(window, reader.block_size)
        self._round = partial(draft_round, head, reader)
        self._graphs: dict[int, Replay] = {}
        self.buckets: list[int] = []

        like = head.weights.norm
        zeros = partial(torch.zeros, device=like.device, dtype=torch.int32)
        self._columns = torch.arange(k + 1, device=like.device, dtype=torch.int32)
        self._buffers = StaticBuffers(
            RoundInputs(
                states=zeros(max_num_reqs, k + 1, head.weights.states_width, dtype=like.dtype),
                token_ids=zeros(max_num_reqs, k + 1),
                slots=zeros(max_num_reqs, k + 1),
                query_starts=zeros(max_num_reqs),
                next_tokens=zeros(max_num_reqs, dtype=torch.int64),
                survived=zeros(max_num_reqs, k + 1, dtype=torch.bool),
                dropped=zeros(max_num_reqs),
                context_lens=zeros(max_num_reqs),
                block_table=zeros(max_num_reqs, min(max_blocks, self._window.blocks) if self._window else max_blocks),
            )
        )

    def capture(self, backend: Backend, bucket: int) -> None:
        """Capture on padded rows alone, which read nothing but the null block."""
        self._pad(0, bucket)
        buffers = self._buffers.rows(bucket)
        buffers.block_table.zero_()
        self._graphs[bucket] = backend.capture(self._round, buffers, [0] * bucket)
        self.buckets = sorted(self._graphs)

    def plan(self, progress: Progress, wants_drafts: bool) -> Plan:
        state = classify(progress)
        prefill = None if progress.all_decode else _prefill_reason(state, progress)
        if not wants_drafts:
            return Plan(state, ingest=True, draft=False, bucket=None, fallback=prefill or Fallback.NO_DRAFTS)
        bucket = select_bucket(self.buckets, len(progress.query_lens))
        no_graph = Fallback.OVERSIZE_BATCH if self.buckets else Fallback.NO_GRAPHS
        return Plan(state, prefill is not None, True, bucket, no_graph if bucket is None else prefill)

    def run(self, batch: Batch, plan: Plan) -> Tensor:
        num_reqs = len(batch.progress.query_lens)
        if plan.ingest:
            states = torch.cat(list(batch.states), -1)
            keys, values = prefill_keys_values(self._head, states, batch.shifted_tokens(), batch.positions)
            self._reader.write(keys, values, batch.slots)
            if not plan.draft:
                return batch.next_tokens.new_full((num_reqs, self._k), -1)
            batch = batch.last_tokens(self._k + 1)  # now shaped like any decode batch, so the k steps still replay

        host_lengths = self.fill(batch, plan.bucket or num_reqs)
        if plan.bucket is None:
            drafts, keys, values, slots = self._run_eagerly(host_lengths)
        else:
            drafts, keys, values, slots = self._graphs[plan.bucket](host_lengths)
        if not plan.ingest:
            # Outside the graph, because a compiler may copy a cache that it sees written.
            self._reader.write(keys, values, slots)
        return drafts[:num_reqs]

    def fill(self, batch: Batch, size: int) -> list[int]:
        """Copy the batch into the first `size` rows of the buffers. Returns the host's context lengths for them."""
        num_reqs, num_tokens = batch.seq_lens.shape[0], batch.token_ids.shape[0]
        inputs = self._buffers.rows(num_reqs)
        torch.cat(list(batch.states), -1, out=inputs.states.flatten(0, 1)[:num_tokens])
        inputs.token_ids.view(-1)[:num_tokens] = batch.token_ids
        inputs.slots.view(-1)[:num_tokens] = batch.slots
        inputs.query_starts.copy_(batch.query_starts)
        inputs.next_tokens.copy_(batch.next_tokens)

        query_lens = batch.query_ends - batch.query_starts
        torch.sub(batch.seq_lens, query_lens, out=inputs.context_lens)
        torch.lt(self._columns, (query_lens - batch.num_rejected).unsqueeze(1), out=inputs.survived)
        host_lengths = batch.progress.context_lens
        if self._window is None:
            inputs.block_table.copy_(batch.block_table)
        else:
            inputs.dropped.copy_(self._window.dropped(inputs.context_lens))
            inputs.context_lens.sub_(inputs.dropped)
            inputs.block_table.copy_(self._window.table(batch.block_table, inputs.dropped))
            host_lengths = host_lengths - self._window.dropped(host_lengths)
        if size > num_reqs:
            self._pad(num_reqs, size)
        return [*host_lengths.tolist(), *[0] * (size - num_reqs)]

    def _pad(self, start: int, stop: int) -> None:
        inputs = self._buffers.rows(stop)
        inputs.context_lens[start:].zero_()
        inputs.survived[start:].zero_()

    def _run_eagerly(self, host_lengths: list[int]) -> tuple[Tensor, ...]:
        inputs = self._buffers.rows(len(host_lengths))
        # No shape is fixed here, so the table can end where the longest context does. Not under a window, where the
        # host's upper bound may have dropped a block more than the true length.
        if self._window is None:
            blocks = max(host_lengths) // self._reader.block_size + 1
            inputs = inputs._replace(block_table=inputs.block_table[:, :blocks])
        return self._round(inputs, host_lengths)
