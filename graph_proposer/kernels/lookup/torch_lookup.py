"""Lookup's rule, in plain torch: where a text's last tokens came earlier in it, what followed there is the draft.

A match is named by its `end`, the position of the token that followed it. The longest wins, and the latest among
equals. A continuation that runs into the end of the text starts over, since the text is then repeating itself.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DEPTH = 8  # how many tokens are compared, unless the shortest match is longer
_ELEMENTS = 1 << 22  # how many tokens of history are searched at once, which bounds the temporary tensors


class Search(NamedTuple):
    """What stays the same from step to step. A slot is a request's place in vLLM's tables."""

    tokens: Tensor  # [slots, max_model_len] int32: prompt and output, then whatever an earlier request left
    lengths: Tensor  # [slots]
    barred: Tensor | None  # [slots, max_model_len] int8: 1 where no match may end
    shortest: int  # a match of fewer tokens is not used
    vocab_size: int  # a continuation with a token beyond it is not used
    greedy_only: bool  # leaves the requests that sample alone
    # With probabilistic drafts, the verifier takes a draft for a sample from these. So a replaced draft has to get
    # all the probability, or the text would be biased.
    logits: Tensor | None  # [rows, k, vocab_size]
    logit_rows: Tensor | None  # [slots]; -1 if another rank has the row. None if the slot is the row

    @property
    def depth(self) -> int:
        return max(DEPTH, self.shortest)


class Rows(NamedTuple):
    """One step's requests."""

    slots: Tensor  # [num_reqs]
    num_sampled: Tensor  # [num_reqs]; 0 in an unfinished prefill
    temperature: Tensor  # [slots]
    longest: int  # no text is longer
    drafts: Tensor  # [num_reqs, steps], replaced in place
    replaced_at: Tensor  # [num_reqs] int32, set to the text's length if the row's drafts are replaced, or else to 0


def look_up(search: Search, rows: Rows) -> None:
    """Replaces the drafts of each row whose text has a long enough match."""
    slots = rows.slots
    steps = rows.drafts.shape[1]
    width = min(rows.longest, search.tokens.shape[1])
    lengths = search.lengths[slots].clamp(max=width)[:, None]
    together = max(1, _ELEMENTS // width)
    parts = zip(slots.split(together), lengths.split(together), strict=True)
    best = torch.cat([_best_match(search, *part, width) for part in parts])
    matched, end = best // width, best % width
    offsets = torch.arange(steps, device=slots.device) % (lengths - end).clamp(min=1)
    tokens = search.tokens[slots[:, None], end + offsets]

    samples = rows.temperature[slots] != 0
    use = (matched[:, 0] >= search.shortest) & (rows.num_sampled > 0) & (tokens.amax(1) < search.vocab_size)
    if search.greedy_only:
        use &= ~samples
    rows.drafts.copy_(torch.where(use[:, None], tokens, rows.drafts))
    rows.replaced_at.copy_(lengths[:, 0] * use)
    if search.logits is not None:
        logit_rows = slots if search.logit_rows is None else search.logit_rows[slots]
        _make_certain(search.logits[:, :steps], torch.where(use & samples, logit_rows, -1), tokens)


def _best_match(search: Search, slots: Tensor, lengths: Tensor, width: int) -> Tensor:
    """Returns each text's best match [num_reqs, 1], encoded as the match's length * width + its end."""
    depth = search.depth
    ends = torch.arange(width, dtype=torch.int32, device=slots.device)
    text = F.pad(search.tokens[:, :width].index_select(0, slots), (depth, 0), value=-1)
    last = text.gather(1, lengths + torch.arange(depth, device=slots.device))  # [num_reqs, depth]
    alive = ends < lengths
    if search.barred is not None:
        alive &= search.barred[:, :width].index_select(0, slots) == 0
    matched = torch.zeros_like(alive, dtype=torch.int8)
    for column in reversed(range(depth)):
        alive &= text[:, column : column + width] == last[:, column, None]
        matched += alive.view(torch.int8)
    return (matched.int() * width + ends).amax(1, keepdim=True)


def _make_certain(logits: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Gives `tokens` all the probability in those `rows` of `logits`. A request whose row is -1 changes nothing.

    Leaving such a request out would wait for the device, so it repeats another request's writes. If all rows are -1,
    the requests write to row 0, which is then restored.
    """
    is_chosen = rows >= 0
    first = logits[0].clone()
    requests = torch.where(is_chosen, torch.arange(len(rows), device=rows.device), rows.argmax())
    rows = rows[requests].clamp(min=0).long()
    tokens = tokens[requests].clamp(0, logits.shape[2] - 1)
    logits.index_fill_(0, rows, -torch.inf)
    logits[rows[:, None], torch.arange(tokens.shape[1], device=rows.device), tokens] = logits.new_zeros(())
    logits[0] = torch.where(is_chosen.any(), logits[0], first)
