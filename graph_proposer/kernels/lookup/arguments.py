"""Lookup's rule, and what its kernels are given.

Where a text's last tokens came earlier, what followed there is a draft. "Earlier" is in the request's own text, or in
an earlier answer of its scope. A match is named by its `end`, the position of the token that followed it. The longest
match wins, then the request's own text, and then the latest.

1. If the text has a match of at least `shortest` tokens, what followed it replaces the whole row.
2. Otherwise the head's drafts stay. If the row has room after them, the search is made again on the text with those
   drafts, and what followed any match is appended.

A continuation that runs into the end of the request's text starts over, since the text is then repeating itself. Where
there is nothing to draft, the text's last token fills in. It has to be a valid one, since the target embeds it.

Where the scheduler can take a length for each request, the head's number of drafts is always verified. Beyond that, a
match of at least `shortest` tokens vouches for as many drafts as it is long, and one of the full depth for all.

It imports no torch, since Ascend's compiler is tested where there is none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

DEPTH = 8  # how many tokens are compared, unless the shortest match is longer
NO_SCOPE = 0

# Under adaptive verification, drafts that are alike form a class, and its counts give their confidence.
LENGTHS = 32  # a looked-up draft is classed by its source, and by the match's length with the drafts before it
HEAD_STEPS = 8  # a draft of the head's is classed by its step,
BINS = 16  # and by the head's own confidence
CLASSES = 2 * LENGTHS + HEAD_STEPS * BINS  # of greedy requests. Those that sample have as many again
NO_CLASS = -1
PRIOR_WEIGHT = 4.0  # a first guess counts as so many verified drafts


class Ring(NamedTuple):
    """Earlier answers. Each has the end of its prompt before it and at least k times -1 after it."""

    tokens: Tensor  # [size] int32
    scopes: Tensor  # [size] int32: the scope of an answer's token, and NO_SCOPE elsewhere
    scope_of_slot: Tensor  # [slots] int32
    filled: int  # the positions from here on are not in use
    cursor: int  # the next answer goes here, so the positions from here on are older than those before


class Answer(NamedTuple):
    """A finished request, and its place in the ring."""

    slot: int
    scope: int
    start: int  # the first position of its text that is kept
    prompt_length: int
    stop: int  # its text is kept up to here, or to its end
    place: int
    size: int


class Rates(NamedTuple):
    """How often each class of draft has been accepted."""

    counts: Tensor  # [2 * CLASSES, 2] int32: the drafts that were judged, and those that were accepted
    classes: Tensor  # [slots, k] int32: of each request's last drafts
    confidences: Tensor  # [max_num_reqs, k] float32, by row. It comes with the head's own
    corrects_head: bool  # whether the head's drafts are counted too


class Search(NamedTuple):
    """What lasts from step to step. A slot is a request's place in vLLM's tables."""

    tokens: Tensor  # [slots, max_model_len] int32: prompt and output, then whatever an earlier request left
    lengths: Tensor  # [slots]
    shortest: int
    vocab_size: int  # a token beyond it is never drafted
    barred: Tensor | None = None  # [slots, max_model_len] int8: 1 where no match may end
    greedy_only: bool = False  # never replaces the head's drafts of a request that samples
    # With probabilistic drafts, the verifier takes a draft for a sample from these. So a draft that is not the head's
    # has to get all the probability, or the text would be biased.
    logits: Tensor | None = None  # [rows, k, vocab_size]
    logit_rows: Tensor | None = None  # [slots]; -1 if another rank has the row. None if the slot is the row
    ring: Ring | None = None
    rates: Rates | None = None
    # [slots] int32: how many of each request's drafts to verify. It is for a CPU, so Triton's kernels do not write it.
    num_to_verify: Tensor | None = None

    @property
    def depth(self) -> int:
        return max(DEPTH, self.shortest)


class Rows(NamedTuple):
    """One step's requests."""

    slots: Tensor  # [num_reqs]
    num_sampled: Tensor  # [num_reqs]; 0 in an unfinished prefill
    num_rejected: Tensor  # [num_reqs]
    temperature: Tensor  # [slots]
    longest: int  # no text is longer
    head_drafts: Tensor  # [num_reqs, head_steps]
    drafts: Tensor  # [num_reqs, at least head_steps]: the result
    replaced_at: Tensor  # [num_reqs] int32, set to the text's length if the row is replaced, or else to 0
    halves_counts: bool = False  # in place of counting this step, so that the rates follow the traffic


class Kernels(Protocol):
    def look_up(self, search: Search, rows: Rows) -> None:
        """Counts the verdicts on the last drafts. Then writes the new drafts, their logits and their confidences."""

    def remember(self, search: Search, answers: Sequence[Answer]) -> None:
        """Copies finished requests into the ring. Their places must not overlap."""
