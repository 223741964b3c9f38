"""What the target hands to the proposer after a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graph_proposer.round.attention.state import Progress


class Paging(NamedTuple):
    """Where the layers of one KV cache group keep a batch. The tensors are like a batch's own."""

    slots: Tensor
    block_table: Tensor


class Batch(NamedTuple):
    """A batch has only real rows. Whoever builds one cuts off the target's padding."""

    # The step's tokens, packed end to end.
    states: Sequence[Tensor]  # each [num_tokens, target_hidden]: the target layers that the draft reads, if any
    token_ids: Tensor  # [num_tokens]; a rejected position may hold -1
    positions: Tensor  # [num_tokens]
    slots: Tensor  # [num_tokens]: block * block_size + offset, or -1 for no write

    query_starts: Tensor  # [num_reqs] int32
    query_ends: Tensor  # [num_reqs] int32
    seq_lens: Tensor  # [num_reqs] int32, rejected tokens included
    num_rejected: Tensor  # [num_reqs] int32; the host never reads it
    next_tokens: Tensor  # [num_reqs] int64: the token just sampled, or the next one of an unfinished prompt
    block_table: Tensor  # [num_reqs, max_blocks] int32

    progress: Progress
    # vLLM may split a draft's layers over several cache groups. `slots` and `block_table` are the first layer's.
    other_groups: Sequence[Paging] = ()

    def paging(self, group: int) -> Paging:
        """A made-up batch lists no other groups, and has the same slots and blocks in all."""
        return self.other_groups[group - 1] if group and self.other_groups else Paging(self.slots, self.block_table)

    def context_lens(self) -> Tensor:
        """Returns [num_reqs] int32: the positions before this step's. Unlike the host's counts, these are exact."""
        return self.seq_lens - (self.query_ends - self.query_starts)

    def shifted_tokens(self) -> Tensor:
        """Returns [num_tokens]: for each surviving position, the token that follows it."""
        # This is done in int32, because Ascend leaves an int64 write of over 100 rows to its slow AI CPU.
        tokens = self.token_ids.int().roll(-1).clamp(min=0)
        tokens[self.query_ends - self.num_rejected - 1] = self.next_tokens.int()
        return tokens.long()

    def last_tokens(self, width: int) -> "Batch":
        """Returns each request cut to its last `width` tokens. The earlier tokens must already be in the cache.

        The cut depends on query lengths alone. Cutting at the last surviving token would make the context's length
        depend on `num_rejected`, and a device that takes lengths from the host would need a sync.
        """
        device = self.query_starts.device
        starts = torch.maximum(self.query_starts, self.query_ends - width)
        rows = (starts[:, None] + torch.arange(width, device=device)).clamp(max=len(self.token_ids) - 1).flatten()
        new_starts = torch.arange(0, len(rows), width, dtype=starts.dtype, device=device)
        kept = np.minimum(self.progress.query_lens, width)
        context_lens = self.progress.context_lens + self.progress.query_lens - kept
        return self._replace(
            states=[states[rows] for states in self.states],
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            slots=self.slots[rows],
            query_starts=new_starts,
            query_ends=new_starts + self.query_ends - starts,
            progress=self.progress._replace(query_lens=kept, context_lens=context_lens),
            other_groups=[group._replace(slots=group.slots[rows]) for group in self.other_groups],
        )
