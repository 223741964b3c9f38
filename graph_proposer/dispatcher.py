"""Batch -> attention state -> bucket -> filled buffers -> one replay, or eager work with a reason."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast as profiler_range  # record_function would dispatch operators

from graph_proposer.attention.reader import Reader
from graph_proposer.attention.state import AttentionState, Progress, classify
from graph_proposer.attention.window import Window
from graph_proposer.batch import Batch
from graph_proposer.capture.backend import Backend, Replay
from graph_proposer.capture.buckets import select_bucket
from graph_proposer.capture.buffers import StaticBuffers
from graph_proposer.draft.head import Head
from graph_proposer.draft.round import RoundInputs, RoundOutputs, draft_round, prefill_keys_values
from graph_proposer.draft.weights import HeadWeights

MAX_SLOTS = 2**31  # the buffers hold them as int32


class Fallback(Enum):
    """Why a propose did eager work. The values are metric labels."""

    NO_GRAPHS = "no_graphs"
    OVERSIZE_BATCH = "oversize_batch"
    PREFILL = "prefill"
    CHUNKED_PREFILL = "chunked_prefill"
    MIXED_BATCH = "mixed_batch"
    NO_DRAFTS = "no_drafts"
    MULTIMODAL = "multimodal"


class Plan(NamedTuple):
    state: AttentionState
    ingest: bool  # write the step's keys and values eagerly, at their real size
    draft: bool
    bucket: int | None  # the graph that runs the k steps, if one does
    fallback: Fallback | None
    steps: int | None = None  # how many drafts are wanted; a graph may make more


# Writes all of a step's keys and values. In a draft of several layers that takes attention over whole prompts, and the
# cache's owner has the kernels for it.
Prefill = Callable[[], object]
# Given a replay's outputs and a way to run the same round eagerly, returns the outputs to use.
Review = Callable[[RoundOutputs, Callable[[], RoundOutputs]], RoundOutputs]


def _prefill_reason(state: AttentionState, progress: Progress) -> Fallback:
    if state is not AttentionState.ChunkedPrefill:
        return Fallback.PREFILL
    return Fallback.MIXED_BATCH if progress.is_mixed else Fallback.CHUNKED_PREFILL


class Dispatcher:
    def __init__(
        self,
        head: Head[HeadWeights],
        reader: Reader | Sequence[Reader],
        k: int,
        max_num_reqs: int,
        max_blocks: int,
        window: int | None = None,
    ) -> None:
        self.readers = list(reader) if isinstance(reader, Sequence) else [reader]  # one a layer
        self.head, self.k, self.max_blocks, self._reader = head, k, max_blocks, self.readers[0]
        if (slots := len(self._reader.keys) * self._reader.block_size) > MAX_SLOTS:
            raise ValueError(f"The draft's KV cache has {slots} slots, and the limit is {MAX_SLOTS}. Make it smaller.")
        self.needs_prefill = len(self.readers) > 1 or not head.shift
        self._window = None if window is None else Window(window, self._reader.block_size)
        self._round = partial(draft_round, head, self.readers)
        self._graphs: dict[int, Replay] = {}
        self._steps: dict[int, int] = {}  # of each graph
        self._serving: list[list[int]] = [[] for _ in range(k + 1)]  # by number of drafts, the buckets that make them

        like = head.weights.cos_sin
        zeros = partial(torch.zeros, device=like.device, dtype=torch.int32)
        self._columns = torch.arange(k + 1, device=like.device, dtype=torch.int32)
        self._buffers = StaticBuffers(
            RoundInputs(
                states=zeros(max_num_reqs, k + 1, head.weights.states_width or 1, dtype=like.dtype),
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

    @property
    def buckets(self) -> list[int]:
        return self._serving[0]

    def capture(self, backend: Backend, bucket: int, steps: int | None = None) -> None:
        """Capture on padded rows alone, which read nothing but the null block."""
        self._pad(0, bucket)
        buffers = self._buffers.rows(bucket)
        buffers.block_table.zero_()
        self._graphs[bucket] = backend.capture(partial(self._round, steps=steps), buffers, [0] * bucket)
        self._steps[bucket] = steps or self.k
        self._index_graphs()

    def drop(self, bucket: int) -> None:
        """Its batches then pad to the next bucket, or run eagerly."""
        self._graphs.pop(bucket, None)
        self._index_graphs()

    def plan(self, progress: Progress, wants_drafts: bool, steps: int | None = None) -> Plan:
        state, steps = classify(progress), steps or self.k
        prefill = None if progress.all_decode else _prefill_reason(state, progress)
        if not wants_drafts:
            return Plan(state, ingest=True, draft=False, bucket=None, fallback=prefill or Fallback.NO_DRAFTS)
        bucket = select_bucket(self._serving[steps], len(progress.query_lens))
        no_graph = Fallback.OVERSIZE_BATCH if self.buckets else Fallback.NO_GRAPHS
        return Plan(state, prefill is not None, True, bucket, no_graph if bucket is None else prefill, steps)

    def run(self, batch: Batch, plan: Plan, prefill: Prefill | None = None, review: Review | None = None) -> Tensor:
        num_reqs = len(batch.progress.query_lens)
        if plan.ingest:
            with profiler_range("graph_proposer: ingest"):
                self._ingest(batch, prefill)
            if not plan.draft:
                return batch.next_tokens.new_full((num_reqs, self.k), -1)
            batch = batch.last_tokens(self.k + 1)  # now shaped like any decode batch, so the k steps still replay

        with profiler_range("graph_proposer: fill"):
            host_lengths = self.fill(batch, plan.bucket or num_reqs)
        if plan.bucket is None:
            outputs = self.run_eagerly(host_lengths, plan.steps)
        else:
            outputs = self.replay(host_lengths)
            if review:
                outputs = review(outputs, partial(self.run_eagerly, host_lengths, self._steps[plan.bucket]))
        if not plan.ingest:
            # Outside the graph, because a compiler may copy a cache that it sees written.
            with profiler_range("graph_proposer: write"):
                for layer, reader in enumerate(self.readers):
                    reader.write(outputs.keys[layer], outputs.values[layer], outputs.slots)
        return outputs.drafts[:num_reqs]

    def fill(self, batch: Batch, size: int) -> list[int]:
        """Copy the batch into the first `size` rows of the buffers. Returns the host's context lengths for them."""
        num_reqs, num_tokens = batch.seq_lens.shape[0], batch.token_ids.shape[0]
        inputs = self._buffers.rows(num_reqs)
        if batch.states:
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

    def replay(self, host_lengths: list[int]) -> RoundOutputs:
        """The round on what `fill` left in the buffers, by the graph of that size. It writes no cache."""
        with profiler_range("graph_proposer: replay"):
            return RoundOutputs(*self._graphs[len(host_lengths)](host_lengths))

    def run_eagerly(self, host_lengths: list[int], steps: int | None = None) -> RoundOutputs:
        """As `replay`, with no graph."""
        inputs = self._buffers.rows(len(host_lengths))
        # No shape is fixed here, so the table can end where the longest context does. Not under a window, where the
        # host's upper bound may have dropped a block more than the true length.
        if self._window is None:
            blocks = max(host_lengths) // self._reader.block_size + 1
            inputs = inputs._replace(block_table=inputs.block_table[:, :blocks])
        with profiler_range("graph_proposer: eager"):
            return self._round(inputs, host_lengths, steps)

    def _ingest(self, batch: Batch, prefill: Prefill | None) -> None:
        if not self.needs_prefill:
            states = torch.cat(list(batch.states), -1)
            keys, values = prefill_keys_values(self.head, states, batch.shifted_tokens(), batch.positions)
            self._reader.write(keys, values, batch.slots)
        elif prefill is None:
            raise ValueError("A stand-alone draft, or one of several layers, cannot ingest a step without `prefill`.")
        else:
            prefill()

    def _pad(self, start: int, stop: int) -> None:
        inputs = self._buffers.rows(stop)
        inputs.context_lens[start:].zero_()
        inputs.survived[start:].zero_()

    def _index_graphs(self) -> None:
        buckets = sorted(self._graphs)
        self._serving = [[size for size in buckets if self._steps[size] >= steps] for steps in range(self.k + 1)]
