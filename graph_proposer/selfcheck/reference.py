"""Compares our eager round with another implementation of the draft, stage by stage.

Each stage of the reference is fed what our round gave that stage. So errors do not pile up from layer to layer, experts
are routed alike, and a fault stands out against the rounding of one stage. Which stages there are depends on the kind
of round, and a Comparison says that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graph_proposer.round.attention.window import Window
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.observer import Stage
from graph_proposer.round.operators.portable import Layer
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.judge import Judge, Verdict
from graph_proposer.selfcheck.observers import Recording
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.quantized import Unquantized, product_errors
from graph_proposer.selfcheck.rounding import (
    PERTURBED_RUNS,
    Error,
    Perturb,
    first_fault,
    least_tolerance,
    needs_measuring,
    row_errors,
    widened,
)

Stages = dict[Stage, Tensor]  # each [rows, ...]
# The sizes of the made-up states of the target. At 1 a norm changes little, and 16 bits would hide a missing norm.
# Only this comparison can use 8: it sharpens attention, and over a whole round that magnifies rounding too much.
SCALES = (1, 8)


class Run(NamedTuple):
    """What our round did for one made-up request."""

    head: Head[HeadWeights]
    batch: Batch
    survivors: int  # how many of the request's fresh positions were not rejected
    outputs: RoundOutputs
    errors: list[Error]  # those that can be found without the reference's stages
    stages: Stages
    cached: Stages  # the keys and values that the round read from the cache, on the host


class Reference(Protocol):
    """Another implementation of the same draft."""

    def combine(self, states: Tensor) -> Tensor:
        """Returns the draft's hidden states, given the target's states [rows, states_width]."""

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Returns that layer's attention. Tensors are [positions, heads, dim], and the queries come last."""

    def stages(self, tokens: Tensor, positions: Tensor, hidden: Tensor | None, ours: Stages, perturb: Layer) -> Stages:
        """Returns all stages but attention, in order. After attention and before an MLP, it goes on from `ours`."""

    def logits(self, picked_from: Tensor) -> Tensor:
        """Returns [rows, vocab] for what drafts are picked from [rows, width]."""

    # The rest is only asked of a block draft.

    value_scale: float

    def block_tokens(self, anchors: Tensor) -> Tensor:
        """Returns each block's input [blocks, block_length], which starts with its anchor [blocks, 1]."""

    def context_keys_values(self, hidden: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns what each layer would write to its cache for these positions of the text."""

    def with_previous_tokens(self, states: Tensor, previous: Tensor) -> Tensor:
        """Returns what drafts are picked from. A draft whose picks depend on the token before adds its embedding."""


class Comparison(Protocol):
    """How one kind of round lines up with the reference."""

    written: tuple[str, str]  # the stages that go into the cache as keys and as values
    picked_from: str  # the last layer's stage that gives the drafts

    def stages(self, run: Run, seen: dict[Stage, list[Tensor]]) -> Stages:
        """Returns our stages, given the run's outputs and the tensors that were recorded in each step."""

    def expect(self, runs: Sequence[Run], ours: Stages, perturb: Layer) -> Stages:
        """Returns the reference's stages, in order. As in `ours`, the rows of each run follow those of the last."""

    def computed(self, runs: Sequence[Run], stages: Stages) -> Stages:
        """Returns `stages` without the rows that the round skips."""
        return stages


def compare_with_reference(comparison: Comparison, probes: Probes, judge: Judge, window: int | None) -> list[Verdict]:
    """Returns a verdict for each made-up request."""
    head = probes.round.head
    if not head.operators.is_quantized:
        return _compare(comparison, probes, judge, window, judge.dtype, with_picks=True)

    # Quantization would hide small faults. So the maths is first checked without it, and the products by themselves.
    unquantized = Unquantized(head.operators)
    plain_head = type(head)(head.weights, unquantized, judge.ranks)
    first, *_ = _compare(comparison, probes.on(plain_head, window), judge, window, judge.dtype, with_picks=False)
    if fault := first.fault or judge.ranks.agreed(first_fault(product_errors(head.operators, unquantized.layers))):
        return [Verdict(first.expected, fault)]
    return _compare(comparison, probes, judge, window, torch.int8, with_picks=True)


def _compare(
    comparison: Comparison, probes: Probes, judge: Judge, window: int | None, dtype: torch.dtype, *, with_picks: bool
) -> list[Verdict]:
    runs = _runs(comparison, probes, judge if with_picks else None, window)
    ours = _joined(runs)

    def expect(perturb: Layer) -> Stages:
        return comparison.computed(runs, comparison.expect(runs, ours, perturb))

    def errors_of(found: Stages) -> list[Error]:
        return list(_errors(found, expected, judge.has_experts, least_tolerance(dtype)))

    expected = expect(lambda x: x)
    errors = errors_of(comparison.computed(runs, ours))
    if judge.ranks.any(needs_measuring(errors)):
        perturb = Perturb(dtype)
        errors = widened(errors, (errors_of(expect(perturb)) for _ in range(PERTURBED_RUNS)))
    errors += [error for run in runs for error in run.errors]
    if fault := judge.ranks.agreed(first_fault(errors)):
        return [Verdict(run.outputs, fault) for run in runs]
    last_layer = len(probes.round.readers) - 1
    states_by_run = expected[comparison.picked_from, last_layer].split(probes.round.head_steps)
    has_overflowed = [judge.ranks.any(not states.isfinite().all()) for states in states_by_run]
    return [Verdict(run.outputs, is_judged=not overflow) for run, overflow in zip(runs, has_overflowed, strict=True)]


def _runs(comparison: Comparison, probes: Probes, pick_judge: Judge | None, window: int | None) -> list[Run]:
    """Returns our round's runs on a few made-up requests. With a `pick_judge`, their drafts are checked too."""
    round, limit = probes.round, probes.max_context
    block_size = round.readers[0].block_size

    def run_on(probes: Probes, context: int, survivors: int, scale: int = 1) -> Run:
        batch = probes.batch([context], [survivors], scale)
        recording = Recording()
        outputs = probes.round.run_eagerly(probes.round.fill(batch, size=1), observer=recording)
        slots = torch.where(torch.arange(round.k + 1) < survivors, batch.slots.cpu(), -1)
        errors = [Error("slots", float((outputs.slots.cpu().view(-1, round.k + 1) != slots).sum()), tolerance=0)]
        if pick_judge and not pick_judge.ranks.any(not outputs.states.isfinite().all()):
            errors += pick_judge.pick_errors(batch, outputs)
        run = Run(round.head, batch, survivors, outputs, errors, stages={}, cached={})
        return run._replace(stages=comparison.stages(run, recording.seen))

    # At the start of a text, with nothing rejected. Those keys and values then become the context of the other runs.
    runs = [run_on(probes, context=0, survivors=round.k + 1, scale=scale) for scale in SCALES]
    written = {stage: x.nan_to_num(0, 0, 0) for stage, x in _joined(runs).items() if stage[0] in comparison.written}
    written = {(name, layer): written[name, probes.first_in_memory_of(layer)] for name, layer in written}
    keys, values = ([written[name, layer] for layer in range(len(round.readers))] for name in comparison.written)
    probes.write_context(keys, values)

    def with_context(run: Run, first_position: int = 0) -> Run:
        rows = torch.arange(first_position, int(run.batch.positions[0])) % probes.capacity
        return run._replace(cached={stage: x.cpu()[rows % len(x)] for stage, x in written.items()})

    # Past the edge of a block, with every draft rejected.
    runs.append(run_on(probes, context=min(block_size + 5, limit, window or limit), survivors=1))
    runs = [with_context(run) for run in runs]

    # Up to the length limit, where a rotary table's base and scaling show. A window makes these as cheap as the others.
    windowed = probes.on(round.head, window=block_size)
    for context, scale in zip((limit, limit // 2), SCALES, strict=True):
        dropped = int(Window(block_size, block_size).dropped(torch.tensor(context)))
        runs.append(with_context(run_on(windowed, context, survivors=2, scale=scale), first_position=dropped))
    return runs


def _joined(runs: Sequence[Run]) -> Stages:
    return {stage: torch.cat([run.stages[stage] for run in runs]) for stage in runs[0].stages}


def _errors(found: Stages, expected: Stages, has_experts: bool, tolerance: float) -> Iterator[Error]:
    for (name, layer), reference in expected.items():
        reference = reference.cpu().flatten(1)
        rows = reference.isfinite().all(1)  # an overflow in the reference says nothing about our round
        errors = row_errors(found[name, layer].cpu()[rows], reference[rows]) if rows.any() else torch.zeros(1)
        # A router may break a tie differently for another number of rows. That moves few rows, and a fault moves most.
        is_routed = has_experts and name in ("states", "the next step's input") and errors.isfinite().all()
        yield Error(f"{name} in layer {layer}", float(errors.median() if is_routed else errors.max()), tolerance)
