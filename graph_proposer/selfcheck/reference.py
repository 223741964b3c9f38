"""Holds our eager round to another implementation of the draft, stage by stage.

Each stage of the reference is fed what our round gave that stage. So errors do not pile up from layer to layer, experts
are routed alike, and a fault stands out against the rounding of one stage.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graph_proposer.attention.window import Window
from graph_proposer.draft.operators import Layer
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.selfcheck.judge import Judge, Verdict
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.quantized import product_errors, without_quantization
from graph_proposer.selfcheck.rounding import (
    SHAKEN_RUNS,
    Error,
    Shake,
    first_fault,
    least_tolerance,
    needs_measuring,
    row_errors,
    widened,
)
from graph_proposer.selfcheck.taps import Stage, tapped

Stages = dict[Stage, Tensor]  # each [rows, ...]


class Reference(Protocol):
    def combine(self, states: Tensor) -> Tensor:
        """The target's states [rows, states_width], as the draft's hidden states."""

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Causal attention. All are [positions, heads, dim], and the queries are the last positions."""

    def stages(self, tokens: Tensor, positions: Tensor, hidden: Tensor | None, ours: Stages, shake: Layer) -> Stages:
        """All but attention, in the order that they run. It goes on from `ours` after attention and before an MLP."""


class _Run(NamedTuple):
    """Our round on one request. A row is a position: the fresh ones that survived, then the drafted ones."""

    outputs: RoundOutputs
    tokens: Tensor
    positions: Tensor
    states: Tensor | None  # the target's, for the fresh rows
    stages: Stages  # zeros where the round skips a row
    drafting: Tensor  # [rows] bool: those that lead to a draft. The last layer skips the others
    context: Tensor  # for each position that it read from the cache, which of the written rows that is
    errors: list[Error]  # that need no stage of the reference


def compare_with_reference(reference: Reference, probes: Probes, judge: Judge, window: int | None) -> list[Verdict]:
    """Quantization would hide small faults. So the maths is first checked without it, and its kernels by themselves."""
    head = probes.round.head
    dtype = head.weights.cos_sin.dtype
    if not head.operators.is_quantized:
        return _compare(reference, probes, judge, window, dtype, with_picks=True)
    plain, layers = without_quantization(head, judge.ranks)
    verdicts = _compare(reference, probes.on(plain, window), judge, window, dtype, with_picks=False)
    fault = verdicts[0].fault or judge.ranks.agreed(first_fault(product_errors(head.operators, layers)))
    if fault:
        return [Verdict(verdicts[0].expected, fault)]
    return _compare(reference, probes, judge, window, torch.int8, with_picks=True)


def _compare(
    reference: Reference, probes: Probes, judge: Judge, window: int | None, dtype: torch.dtype, *, with_picks: bool
) -> list[Verdict]:
    round, picking = probes.round, judge if with_picks else None
    width, block_size, layers = round.k + 1, round.readers[0].block_size, range(len(round.readers))
    # From the start of a text with nothing rejected. Those keys and values are then the context of the others.
    runs = [_run(probes, picking, 0, width, 0) for _ in range(2)]
    keys, values = (
        [torch.cat([run.stages[name, layer] for run in runs]).nan_to_num(0, 0, 0) for layer in layers]
        for name in ("keys", "values")
    )
    probes.write_context(keys, values)
    # Past a block's edge, with every draft rejected.
    runs.append(_run(probes, picking, min(block_size + 5, probes.max_context, window or probes.max_context), 1, 0))
    # Up to the length limit, where a rotary table's base and scaling show. A window makes that as cheap as the others.
    far = probes.on(round.head, block_size)
    for context in (probes.max_context // 2, probes.max_context):
        first = int(Window(block_size, block_size).dropped(torch.tensor(context)))
        runs.append(_run(far, picking, context, min(2, width), first))

    ours = {stage: torch.cat([run.stages[stage] for run in runs]) for stage in runs[0].stages}
    drafting = torch.cat([run.drafting for run in runs])

    def errors_of(found: Stages, expected: Stages) -> list[Error]:
        return list(_errors(found, expected, drafting, len(layers) - 1, judge.routed, least_tolerance(dtype)))

    expected = _expect(reference, runs, ours, keys, values, lambda x: x)
    errors = errors_of(ours, expected)
    if judge.ranks.any(needs_measuring(errors)):
        shake = Shake(dtype)
        shaken = (_expect(reference, runs, ours, keys, values, shake) for _ in range(SHAKEN_RUNS))
        errors = widened(errors, (errors_of(each, expected) for each in shaken))
    fault = judge.ranks.agreed(first_fault([*errors, *(error for run in runs for error in run.errors)]))
    states = expected["states", len(layers) - 1].cpu()[drafting].split(round.k)
    return [
        Verdict(run.outputs, fault, is_judged=bool(fault) or not judge.ranks.any(not each.isfinite().all()))
        for run, each in zip(runs, states, strict=True)
    ]


def _run(probes: Probes, judge: Judge | None, context: int, survivors: int, first: int) -> _Run:
    """The round reads the cache from position `first` on. With a judge, its drafts are checked too."""
    round, head = probes.round, probes.round.head
    batch, fresh, last = probes.batch([context], [survivors]), survivors + 1 - head.shift, len(head.blocks) - 1
    with tapped(head) as seen:
        outputs = round.run_eagerly(round.fill(batch, 1))
    slots = torch.where(torch.arange(round.k + 1) < survivors, batch.slots.cpu(), -1)
    errors = [Error("slots", float((outputs.slots.cpu() != slots).sum()), 0)]
    if judge and not judge.ranks.any(not outputs.states.isfinite().all()):
        errors += judge.pick_errors(batch, outputs)

    def rows(steps: Sequence[Tensor]) -> Tensor:
        start = steps[0][0, :fresh]
        return torch.cat([start.new_zeros(fresh - len(start), *start.shape[1:]), start, *(x[0] for x in steps[1:])])

    stages = {stage: rows(steps) for stage, steps in seen.items()}
    stages["states", last] = rows(outputs.states.split(1, 1))
    for layer in range(last + 1):  # as they would be written
        stages["keys", layer][:survivors] = outputs.keys[layer, :survivors]
        stages["values", layer][:survivors] = outputs.values[layer, :survivors]
    drafts = outputs.drafts[0, :-1].clamp(0, head.weights.vocab_size - 1)
    tokens = torch.cat([batch.token_ids[head.shift : survivors].long(), batch.next_tokens, drafts])
    positions = context + torch.arange(len(tokens), device=tokens.device)
    states = batch.states[0][:survivors] if batch.states else None
    drafting, read = torch.arange(len(tokens)) >= fresh - 1, torch.arange(first, context) % probes.capacity
    return _Run(outputs, tokens, positions, states, stages, drafting, read, errors)


def _expect(
    reference: Reference,
    runs: Sequence[_Run],
    ours: Stages,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    shake: Callable[[Tensor], Tensor],
) -> Stages:
    """The reference's stages for all runs in one pass. Given our attention, no row depends on another."""
    hidden = []
    for run in runs:
        if run.states is not None:
            fed_back = run.stages["the next step's input", len(keys) - 1][len(run.states) - 1 : -1]
            hidden += [shake(reference.combine(shake(run.states))), fed_back]
    tokens, positions = torch.cat([run.tokens for run in runs]), torch.cat([run.positions for run in runs])
    expected = reference.stages(tokens, positions, torch.cat(hidden) if hidden else None, ours, shake)

    def attend(run: _Run, layer: int) -> Tensor:
        read = [
            torch.cat([written.cpu()[run.context % len(written)], run.stages[name, layer].cpu()])
            for name, written in (("keys", keys[layer]), ("values", values[layer]))
        ]
        return shake(reference.attend(layer, shake(run.stages["queries", layer].cpu()), *read))

    return expected | {("attention", i): torch.cat([attend(run, i) for run in runs]) for i in range(len(keys))}


def _errors(
    found: Stages, expected: Stages, drafting: Tensor, last: int, routed: bool, tolerance: float
) -> Iterator[Error]:
    for (name, layer), reference in expected.items():
        reference = reference.cpu().flatten(1)
        rows = reference.isfinite().all(1)  # an overflow of the reference's says nothing about us
        if layer == last and name not in ("keys", "values"):
            rows &= drafting
        errors = row_errors(found[name, layer].cpu()[rows], reference[rows]) if rows.any() else torch.zeros(1)
        # A router may still break a tie otherwise for another number of rows. That moves few rows, and a fault most.
        is_routed = routed and name in ("states", "the next step's input") and errors.isfinite().all()
        yield Error(f"{name} in layer {layer}", float(errors.median() if is_routed else errors.max()), tolerance)
