"""Holds a block draft's eager round to vLLM's module, stage by stage, as selfcheck/reference.py does for the others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from graph_proposer.attention.window import Window
from graph_proposer.draft.operators import Layer
from graph_proposer.draft.round import RoundOutputs
from graph_proposer.selfcheck.judge import Judge, Verdict
from graph_proposer.selfcheck.probe import Probes
from graph_proposer.selfcheck.quantized import product_errors, without_quantization
from graph_proposer.selfcheck.reference import Stages
from graph_proposer.selfcheck.rounding import (
    SHAKEN_RUNS,
    Error,
    Shake,
    first_fault,
    least_tolerance,
    needs_measuring,
    relative_error,
    widened,
)
from graph_proposer.selfcheck.taps import tapped
from graph_proposer.serving.models.lender import forward_context
from graph_proposer.swap import swapped

if TYPE_CHECKING:  # it imports this package
    from graph_proposer.serving.stock_module import StockModule

_FRESH = "the fresh keys", "the fresh values"
_PICKED_FROM = "what the drafts are picked from"


class _Run(NamedTuple):
    """Our round on one request."""

    outputs: RoundOutputs
    states: Tensor  # the target's, of the fresh positions that survived, as is `positions`
    positions: Tensor
    anchor: Tensor  # [1]
    stages: Stages
    context: Tensor  # for each position that it read from the cache, which of the written rows that is
    errors: list[Error]  # that need no stage of the module


def compare_blocks(module: StockModule, probes: Probes, judge: Judge, window: int | None) -> list[Verdict]:
    """Quantization would hide small faults. So the maths is first checked without it, and its kernels by themselves."""
    head = probes.round.head
    dtype = head.weights.cos_sin.dtype
    if not head.operators.is_quantized:
        return _compare(module, probes, judge, window, dtype, with_picks=True)
    plain, layers = without_quantization(head, judge.ranks)
    verdicts = _compare(module, probes.on(plain, window), judge, window, dtype, with_picks=False)
    if fault := verdicts[0].fault or judge.ranks.agreed(first_fault(product_errors(head.operators, layers))):
        return [Verdict(verdicts[0].expected, fault)]
    return _compare(module, probes, judge, window, torch.int8, with_picks=True)


def _compare(
    module: StockModule, probes: Probes, judge: Judge, window: int | None, dtype: torch.dtype, *, with_picks: bool
) -> list[Verdict]:
    round, picking = probes.round, judge if with_picks else None
    block_size, layers = round.readers[0].block_size, range(len(round.readers))
    # From the start of a text with nothing rejected. Those keys and values are then the context of the others.
    runs = [_run(probes, picking, 0, round.k + 1, 0) for _ in range(2)]
    written = [
        [torch.cat([run.stages[name, layer] for run in runs]).nan_to_num(0, 0, 0) for layer in layers]
        for name in _FRESH
    ]
    probes.write_context(*written)
    # Past a block's edge with every draft rejected, and at the length limit, which a window makes as cheap.
    runs.append(_run(probes, picking, min(block_size + 5, probes.max_context, window or probes.max_context), 1, 0))
    first = int(Window(block_size, block_size).dropped(torch.tensor(probes.max_context)))
    runs.append(_run(probes.on(round.head, block_size), picking, probes.max_context, 2, first))

    def errors_of(found: Stages, expected: Stages) -> list[Error]:
        """An overflow of the module's says nothing about us."""
        errors = []
        for (name, layer), rows in expected.items():
            finite = rows.flatten(1).isfinite().all(1).cpu()
            size = relative_error(found[name, layer].cpu()[finite], rows.cpu()[finite]) if finite.any() else 0.0
            errors.append(Error(f"{name} in layer {layer}", size, least_tolerance(dtype)))
        return errors

    ours = {stage: torch.cat([run.stages[stage] for run in runs]) for stage in runs[0].stages}
    expected = _expect(module, runs, ours, written, lambda x: x)
    errors = errors_of(ours, expected)
    if judge.ranks.any(needs_measuring(errors)):
        shake = Shake(dtype)
        shaken = (_expect(module, runs, ours, written, shake) for _ in range(SHAKEN_RUNS))
        errors = widened(errors, (errors_of(each, expected) for each in shaken))
    fault = judge.ranks.agreed(first_fault([*errors, *(error for run in runs for error in run.errors)]))
    return [
        Verdict(run.outputs, fault, is_judged=bool(fault) or not judge.ranks.any(not each.isfinite().all()))
        for run, each in zip(runs, expected[_PICKED_FROM, layers[-1]].split(round.k), strict=True)
    ]


def _run(probes: Probes, judge: Judge | None, context: int, survivors: int, first: int) -> _Run:
    """The round reads the cache from position `first` on. With a judge, its drafts are checked too."""
    round, batch = probes.round, probes.batch([context], [survivors])
    with tapped(round.head) as seen:
        outputs = round.run_eagerly(round.fill(batch, 1))
    slots = torch.where(torch.arange(round.k + 1) < survivors, batch.slots.cpu(), -1)
    errors = [Error("slots", float((outputs.slots.cpu() != slots).sum()), 0)]
    if judge and not judge.ranks.any(not outputs.states.isfinite().all()):
        errors += judge.pick_errors(batch, outputs)

    stages = {stage: once[0] for stage, (once,) in seen.items()}
    for name, rows in zip(_FRESH, (outputs.keys, outputs.values), strict=True):
        stages |= {(name, layer): each[:survivors] for layer, each in enumerate(rows)}
    stages[_PICKED_FROM, len(round.readers) - 1] = outputs.states[0]
    read = torch.arange(first, context) % probes.capacity
    return _Run(
        outputs, batch.states[0][:survivors], batch.positions[:survivors], batch.next_tokens, stages, read, errors
    )


def _expect(
    module: StockModule, runs: Sequence[_Run], ours: Stages, written: Sequence[Sequence[Tensor]], shake: Layer
) -> Stages:
    """The module's stages for all runs in one pass. The block's layout is vLLM's too, and not taken from our round."""
    model, config = module.model, module.vllm_config.speculative_config.speculator_config
    k, length, last = config.num_speculative_tokens, config.num_query_tokens, len(module.layers) - 1
    scale = module.layers[0].self_attn.v_scale or 1
    anchors = torch.stack([run.anchor for run in runs])
    tokens = torch.cat([anchors, anchors.new_full((len(runs), length - 1), model.model.mask_token_id)], 1)
    positions = torch.stack([run.positions[-1:] for run in runs]) + torch.arange(1, length + 1, device=tokens.device)
    expected = _fresh(module, runs, shake) | module.stages(tokens.flatten(), positions.flatten(), None, ours, shake)

    states = expected.pop(("states", last)).view(len(runs), length, -1)[:, -k:].flatten(0, 1)
    if hasattr(model, "markov_embed"):
        previous = torch.cat([anchors, torch.cat([run.outputs.drafts[:, :-1] for run in runs])], 1)
        states = torch.cat([states, model.markov_embed(previous.flatten().clamp(0, model.config.vocab_size - 1))], 1)
    expected[_PICKED_FROM, last] = states

    for layer in range(last + 1):
        expected["values", layer] = expected["values", layer] / scale  # we look at ours before they are scaled
        cached = [side[layer].cpu() for side in written]
        expected["attention", layer] = torch.cat([_attend(module, layer, run, cached, shake) for run in runs])
    return expected


def _fresh(module: StockModule, runs: Sequence[_Run], shake: Layer) -> Stages:
    """What the module would write to the cache for the fresh positions."""
    states, positions = torch.cat([run.states for run in runs]), torch.cat([run.positions for run in runs])
    seen: Stages = {}

    def note(attention: Any, keys: Tensor, values: Tensor, *_: Any) -> None:
        layer = module.attentions.index(attention)
        seen.update({(name, layer): shake(x).clone() for name, x in zip(_FRESH, (keys, values), strict=True)})

    hidden = shake(module.combine(shake(states)))
    with ExitStack() as stack, forward_context(module.vllm_config, len(states)):
        for attention in module.attentions:
            stack.enter_context(swapped(attention.impl, "do_kv_cache_update", note))
        module.model.precompute_and_store_context_kv(hidden, positions, torch.full_like(positions, -1))
    return seen


def _attend(module: StockModule, layer: int, run: _Run, cached: Sequence[Tensor], shake: Layer) -> Tensor:
    """On the host and in float32, so that no device kernel is on both sides of the comparison."""
    attention, ours = (
        module.layers[layer].self_attn,
        {key[0]: x.cpu() for key, x in run.stages.items() if key[1] == layer},
    )
    block = ours["keys"], ours["values"] * (attention.v_scale or 1)
    keys, values = (
        torch.cat([context[run.context % len(context)], ours[name], own]).float().transpose(0, 1)
        for context, name, own in zip(cached, _FRESH, block, strict=True)
    )
    query, positions = shake(ours["queries"]), torch.arange(keys.shape[1])
    distance = positions[-len(query) :, None] - positions
    visible = (distance.abs() < (attention.sliding_window or len(positions))) & (
        (distance >= 0) | (not attention.causal)
    )
    attended = torch.nn.functional.scaled_dot_product_attention(
        query.float().transpose(0, 1), keys, values, visible, scale=attention.scaling, enable_gqa=True
    )
    return shake(attended.transpose(0, 1).to(query))
