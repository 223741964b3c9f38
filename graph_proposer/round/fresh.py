"""Turns the target's packed tensors into the input of the draft's first step, which has a row for each request."""

from typing import NamedTuple

import torch
from torch import Tensor


class RoundInputs(NamedTuple):
    """A batch in the round's buffers. A padded row has a span of zeros, and otherwise what an earlier batch left."""

    # The step's tokens, packed end to end, and stored with room for k + 1 a request.
    states: Tensor  # [num_reqs, k + 1, states_width]
    token_ids: Tensor  # [num_reqs, k + 1] int32
    slots: Tensor  # [num_reqs, k + 1] int32

    # [num_reqs, 4] int32: where a request's tokens start and end among those, its length, and how many were rejected.
    spans: Tensor
    next_tokens: Tensor  # [num_reqs] int64: the token after the last surviving position
    dropped: Tensor  # [num_reqs] int32: leading positions that a window has cut from the table; otherwise 0
    block_table: Tensor  # [num_reqs, max_blocks] int32

    def context_lens(self) -> Tensor:
        """Returns [num_reqs] int32: the number of committed positions that the block table holds."""
        starts, ends, seq_lens, _ = self.spans.unbind(1)
        return (seq_lens - (ends - starts) - self.dropped).clamp(min=0)


class Fresh(NamedTuple):
    """The positions that the target has just run. `length` is k + 1.

    A head without a shift also takes the token just sampled, so its `length` is k + 2.
    """

    tokens: Tensor  # [num_reqs, length]
    states: Tensor  # [num_reqs, length, states_width]
    positions: Tensor  # [num_reqs, length] int32
    slots: Tensor  # [num_reqs, k + 1]; -1 unless the position survived
    num_visible: Tensor  # [num_reqs] int32: how many leading columns count. A padded row has one, of no meaning
    last: Tensor  # [num_reqs] int32: the last column that counts, as an index into the flattened batch
    ahead: Tensor  # [k, num_reqs, 1] int32: the position of each step's query, starting with that column's
    context_lens: Tensor  # [num_reqs] int32

    def last_row(self, x: Tensor) -> Tensor:
        """Returns each request's last column that counts, [num_reqs, 1, ...], of `x` [num_reqs, length, ...]."""
        return x.flatten(0, 1).index_select(0, self.last)[:, None]


def unpack(inputs: RoundInputs, shift: int) -> Fresh:
    num_reqs, width = inputs.token_ids.shape
    length = width + 1 - shift

    def count(stop: int) -> Tensor:
        return torch.arange(stop, device=inputs.spans.device, dtype=torch.int32)

    starts, ends, seq_lens, num_rejected = inputs.spans[:, :, None].unbind(1)  # each [num_reqs, 1]
    columns = count(length)
    query_lens = ends - starts
    committed = seq_lens - query_lens
    survivors = query_lens - num_rejected
    newest = (survivors - shift).clamp(min=0)  # the column of the token just sampled

    def by_request(packed: Tensor, offsets: Tensor) -> Tensor:
        # Columns past a request's own tokens read a neighbour's, which nothing attends to.
        return packed.flatten(0, 1)[(starts + offsets).clamp(max=num_reqs * width - 1)]

    return Fresh(
        tokens=torch.where(
            columns < newest, by_request(inputs.token_ids, columns + shift), inputs.next_tokens[:, None]
        ),
        states=by_request(inputs.states, columns) if shift else inputs.states,
        positions=committed + columns,
        slots=torch.where(columns[:width] < survivors, by_request(inputs.slots, columns[:width]), -1),
        num_visible=newest[:, 0] + 1,
        last=count(num_reqs) * length + newest[:, 0],
        # Both terms have three dimensions. Otherwise npugraph_ex adds in place when k is 1, and loses a dimension.
        ahead=(committed + newest)[None] + columns[: width - 1, None, None],
        context_lens=inputs.context_lens(),
    )
