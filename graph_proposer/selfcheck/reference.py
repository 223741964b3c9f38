"""Holds our eager round to another implementation of the draft, which runs on a whole short text with no cache."""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graph_proposer.batch import Batch
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.rounds.base import Round
from graph_proposer.selfcheck.judge import Judge, Verdict
from graph_proposer.selfcheck.probe import Probes


class Pass(NamedTuple):
    keys: Tensor  # [layers, length, kv_heads, dim], as is `values`
    values: Tensor
    # Of the last position alone.
    attended: Tensor  # [heads, dim]
    state: Tensor  # [hidden], as is `hidden`
    hidden: Tensor


class Reference(Protocol):
    def combine(self, states: Tensor) -> Tensor:
        """The target's states [length, states_width], as the draft's hidden states."""

    def __call__(self, tokens: Tensor, hidden: Tensor | None, last_position: int) -> Pass:
        """Positions stop at `last_position`, the end of the rotary table, as the round's do."""


def compare_with_reference(reference: Reference, probes: Probes, judge: Judge, window: int | None) -> list[Verdict]:
    """From the start of a text with nothing rejected, and then past a block's edge with most drafts rejected."""
    round = probes.round
    longest = min(probes.capacity, probes.max_context, window or probes.capacity)
    cases = (0, round.k + 1), (min(round.readers[0].block_size + 5, longest), 1)
    return [_compare(reference, probes, judge, context, survivors) for context, survivors in cases]


def _compare(reference: Reference, probes: Probes, judge: Judge, context: int, survivors: int) -> Verdict:
    round = probes.round
    batch, (tokens, states) = probes.batch([context], [survivors]), probes.text(context)
    tokens = torch.cat([tokens, batch.token_ids[:survivors], batch.next_tokens])[round.head.shift :]
    hidden = reference.combine(torch.cat([states, batch.states[0][:survivors]])) if batch.states else None
    first = reference(tokens, hidden, len(round.head.weights.cos_sin) - 1)
    probes.write_context(first.keys, first.values)
    found = round.run_eagerly(round.fill(batch, 1))
    return judge.compare(
        batch, found, partial(_following, found.drafts, reference, round, batch, first, tokens, hidden)
    )


def _following(
    drafts: Tensor, reference: Reference, round: Round, batch: Batch, first: Pass, tokens: Tensor, hidden: Tensor | None
) -> RoundOutputs:
    """What the reference computes after its `first` pass, when it is fed our drafts."""
    weights, passes = round.head.weights, [first]
    for draft in drafts[0, :-1].clamp(0, weights.vocab_size - 1):
        tokens = torch.cat([tokens, draft[None]])
        hidden = None if hidden is None else torch.cat([hidden, passes[-1].hidden[None]])
        passes.append(reference(tokens, hidden, len(weights.cos_sin) - 1))
    survived = torch.arange(round.k + 1, device=tokens.device) <= round.k - batch.num_rejected
    fresh = batch.positions.clamp(max=first.keys.shape[1] - 1)
    return RoundOutputs(
        drafts=drafts,
        keys=first.keys[:, fresh],
        values=first.values[:, fresh],
        slots=torch.where(survived, batch.slots, -1),
        attended=torch.stack([each.attended for each in passes])[None],
        states=torch.stack([each.state for each in passes])[None],
    )
