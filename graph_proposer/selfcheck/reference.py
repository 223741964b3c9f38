"""Holds our eager round to another implementation of the draft, stage by stage.

Each stage of the reference is fed what our round gave that stage. So errors do not pile up from layer to layer, experts
are routed alike, and a fault stands out against the rounding of one stage. What the stages are depends on the kind of
round, and a Comparison says that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graph_proposer.round.attention.window import Window
from graph_proposer.round.base import RoundOutputs
from graph_proposer.round.batch import Batch
from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Layer
from graph_proposer.round.weights import HeadWeights
from graph_proposer.selfcheck.hooks import Stage, hooked
from graph_proposer.selfcheck.judge import Judge, Verdict
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.quantized import product_errors, without_quantization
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
# Of the target's states. At 1 a norm changes little, and 16 bits would hide a missing one. Only this comparison can use
# the larger: it sharpens attention, which over a whole round would magnify rounding beyond any tolerance.
SCALES = 1, 8


class Run(NamedTuple):
    """Our round on one request."""

    head: Head[HeadWeights]
    batch: Batch
    survivors: int
    outputs: RoundOutputs
    errors: list[Error]  # that need no stage of the reference
    stages: Stages
    cached: Stages  # on the host: the keys and values that it read from the cache


class Reference(Protocol):
    """Another implementation of the same draft."""

    def combine(self, states: Tensor) -> Tensor:
        """The target's states [rows, states_width], as the draft's hidden states."""

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [positions, heads, dim], and the queries are the last positions."""

    def stages(self, tokens: Tensor, positions: Tensor, hidden: Tensor | None, ours: Stages, perturb: Layer) -> Stages:
        """All but attention, in the order that they run. It goes on from `ours` after attention and before an MLP."""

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
        """Ours, from the run's outputs and from what was hooked in each step."""

    def expect(self, runs: Sequence[Run], ours: Stages, perturb: Layer) -> Stages:
        """The reference's, in the order that they run. As in `ours`, the runs' rows follow each other."""

    def computed(self, runs: Sequence[Run], stages: Stages) -> Stages:
        """Without the rows that the round skips."""
        return stages


def compare_with_reference(comparison: Comparison, probes: Probes, judge: Judge, window: int | None) -> list[Verdict]:
    """Quantization would hide small faults. So the maths is first checked without it, and its kernels by themselves."""
    head = probes.round.head
    dtype = head.weights.cos_sin.dtype
    if not head.operators.is_quantized:
        return _compare(comparison, probes, judge, window, dtype, with_picks=True)
    plain, layers = without_quantization(head, judge.ranks)
    verdicts = _compare(comparison, probes.on(plain, window), judge, window, dtype, with_picks=False)
    fault = verdicts[0].fault or judge.ranks.agreed(first_fault(product_errors(head.operators, layers)))
    if fault:
        return [Verdict(verdicts[0].expected, fault)]
    return _compare(comparison, probes, judge, window, torch.int8, with_picks=True)


def _compare(
    comparison: Comparison, probes: Probes, judge: Judge, window: int | None, dtype: torch.dtype, *, with_picks: bool
) -> list[Verdict]:
    runs = _runs(comparison, probes, judge if with_picks else None, window)
    ours = _joined(runs)

    def expect(perturb: Layer) -> Stages:
        return comparison.computed(runs, comparison.expect(runs, ours, perturb))

    def errors_of(found: Stages) -> list[Error]:
        return list(_errors(found, expected, judge.routed, least_tolerance(dtype)))

    expected = expect(lambda x: x)
    errors = errors_of(comparison.computed(runs, ours))
    if judge.ranks.any(needs_measuring(errors)):
        perturb = Perturb(dtype)
        errors = widened(errors, (errors_of(expect(perturb)) for _ in range(PERTURBED_RUNS)))
    fault = judge.ranks.agreed(first_fault([*errors, *(error for run in runs for error in run.errors)]))
    states = expected[comparison.picked_from, len(probes.round.readers) - 1].split(probes.round.k)
    return [
        Verdict(run.outputs, fault, is_judged=bool(fault) or not judge.ranks.any(not each.isfinite().all()))
        for run, each in zip(runs, states, strict=True)
    ]


def _runs(comparison: Comparison, probes: Probes, judge: Judge | None, window: int | None) -> list[Run]:
    round, limit = probes.round, probes.max_context
    block_size, layers = round.readers[0].block_size, range(len(round.readers))
    # From the start of a text with nothing rejected. Those keys and values are then the context of the others.
    runs = [_run(comparison, probes, judge, 0, round.k + 1, scale) for scale in SCALES]
    written = {stage: x.nan_to_num(0, 0, 0) for stage, x in _joined(runs).items() if stage[0] in comparison.written}
    probes.write_context(*([written[name, layer] for layer in layers] for name in comparison.written))

    def having_read(run: Run, first: int = 0) -> Run:
        rows = torch.arange(first, int(run.batch.positions[0])) % probes.capacity
        return run._replace(cached={stage: x.cpu()[rows % len(x)] for stage, x in written.items()})

    # Past a block's edge, with every draft rejected.
    runs.append(_run(comparison, probes, judge, min(block_size + 5, limit, window or limit), 1))
    runs = list(map(having_read, runs))
    # Up to the length limit, where a rotary table's base and scaling show. A window makes that as cheap as the others.
    far = probes.on(round.head, block_size)
    for context, scale in zip((limit, limit // 2), SCALES, strict=True):
        first = int(Window(block_size, block_size).dropped(torch.tensor(context)))
        runs.append(having_read(_run(comparison, far, judge, context, 2, scale), first))
    return runs


def _run(
    comparison: Comparison, probes: Probes, judge: Judge | None, context: int, survivors: int, scale: int = 1
) -> Run:
    """With a judge, its drafts are checked too."""
    round, batch = probes.round, probes.batch([context], [survivors], scale)
    with hooked(round.head) as seen:
        outputs = round.run_eagerly(round.fill(batch, 1))
    slots = torch.where(torch.arange(round.k + 1) < survivors, batch.slots.cpu(), -1)
    errors = [Error("slots", float((outputs.slots.cpu() != slots).sum()), 0)]
    if judge and not judge.ranks.any(not outputs.states.isfinite().all()):
        errors += judge.pick_errors(batch, outputs)
    run = Run(round.head, batch, survivors, outputs, errors, stages={}, cached={})
    return run._replace(stages=comparison.stages(run, seen))


def _joined(runs: Sequence[Run]) -> Stages:
    return {stage: torch.cat([run.stages[stage] for run in runs]) for stage in runs[0].stages}


def _errors(found: Stages, expected: Stages, routed: bool, tolerance: float) -> Iterator[Error]:
    for (name, layer), reference in expected.items():
        reference = reference.cpu().flatten(1)
        rows = reference.isfinite().all(1)  # an overflow of the reference's says nothing about us
        errors = row_errors(found[name, layer].cpu()[rows], reference[rows]) if rows.any() else torch.zeros(1)
        # A router may still break a tie otherwise for another number of rows. That moves few rows, and a fault most.
        is_routed = routed and name in ("states", "the next step's input") and errors.isfinite().all()
        yield Error(f"{name} in layer {layer}", float(errors.median() if is_routed else errors.max()), tolerance)
