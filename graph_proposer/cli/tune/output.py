"""`tune`'s result as text, as JSON and as a picture."""

import json
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from graph_proposer.cli.output_files import chart
from graph_proposer.cli.tune.contender import PAYS, Contender, Speculative
from graph_proposer.cli.tune.result import Finalist, Result
from graph_proposer.cli.tune.timing import BatchCosts
from graph_proposer.cli.tune.traffic import Traffic
from graph_proposer.cli.tune.verdict import notes, verdict

BAR = 30  # characters of the longest bar
COLUMN = 24  # characters for each finalist


def as_text(result: Result) -> str:
    setup, finalist = result.setup, result.winner
    winner = finalist.contender
    lines = [
        f"{setup['target']!r} on {setup['device']}, with {winner.method}, drafted by {finalist.drafter}",
        f"{setup['prompts']} prompts of {setup['prompt_tokens']:.0f} tokens and answers of "
        f"{winner.mix.answer_tokens:.0f} on average, at temperature {setup['temperature']:g}",
        _wrapped(
            f"Acceptance by position, in {sum(finalist.rounds)} rounds: "
            + ", ".join(f"{share:.0%}" for share in finalist.acceptance)
        ),
        "",
        *_table_by_k(winner),
        *_table_by_kind(result),
        "",
    ]
    for other in result.contenders:
        if other is not winner and (config := other.speculative_config):
            lines += [f"The best of {other.method}, which did not win: {json.dumps(config)}", ""]
    lines += map(_wrapped, (*notes(result), verdict(result)))
    if config := winner.speculative_config:
        lines += ["Give `vllm serve` this, in place of any speculative flags:", "", _flag(config)]
    return "\n".join(lines)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False)


def _flag(config: Speculative) -> str:
    return f"--speculative-config {shlex.quote(json.dumps(config))}"


def _table_by_k(contender: Contender) -> Iterator[str]:
    yield "batch     k  target ms  draft ms  spread  tokens a round  tokens/s  speed-up"
    top_gain = max(1, *(contender.gain(batch, k) for batch in contender.batches for k in batch.rounds))
    for batch in contender.batches:
        yield from (_row(contender, batch, k, top_gain) for k in (None, *batch.rounds))
        yield ""


def _row(contender: Contender, batch: BatchCosts, k: int | None, top_gain: float) -> str:
    if k is None:
        gain, timing = 1.0, batch.plain
        costs = f"{batch.size:5d}  none  {timing.cost.ms:9.1f}  {'':8}"
    else:
        gain, timing = contender.gain(batch, k), batch.rounds[k]
        cost = contender.round_cost(batch, k, contender.mix)
        costs = f"{'':5}  {k:4d}  {cost.target_ms:9.1f}  {cost.draft_ms:8.1f}"
    spread = "?" if timing.spread is None else f"{timing.spread:.1%}"
    bar = ("-" if k is None else "#") * round(BAR * gain / top_gain)
    if k and k == contender.best_k(batch):
        bar += " best"
    length = contender.mix.lengths[k or 0]
    return f"{costs}  {spread:>6}  {length:14.2f}  {contender.speed(batch, k):8.1f}  {gain:7.2f}x  {bar}"


def _table_by_kind(result: Result) -> Iterator[str]:
    """Each finalist's speed-up at its best k, with a row for the mix and for each kind of traffic."""
    traffic = result.contenders[0].traffic
    names = [kind.name if kind.name.isprintable() else repr(kind.name) for kind in traffic]
    width = max(map(len, names))
    methods = "".join(f"{contender.method:{COLUMN}}" for contender in result.contenders)
    yield f"batch  {'traffic':{width}}  share  {methods}".rstrip()
    for place, batch in enumerate(result.winner.contender.batches):
        for row, (name, kind) in enumerate(zip(names, traffic, strict=True)):
            cells = "".join(f"{_cell(contender, place, row):{COLUMN}}" for contender in result.contenders)
            yield f"{'' if row else batch.size:>5}  {name:{width}}  {kind.share:5.0%}  {cells}".rstrip()


def _cell(contender: Contender, place: int, row: int) -> str:
    if place >= len(contender.batches):
        return "" if row else "not timed"
    batch = contender.batches[place]
    k = contender.best_k(batch)
    gain = contender.gain(batch, k, contender.traffic[row])
    if row:
        return f"{gain:.2f}x"
    margin = "" if batch.plain.spread is None else f" +-{gain * batch.margin(k):.2f}"
    return f"{gain:.2f}x{margin} at k={k}"


def as_json(result: Result) -> str:
    finalist = result.winner
    winner = finalist.contender
    more_setup = {
        "drafter": finalist.drafter,
        "rounds": sum(finalist.rounds),
        "answer_tokens": winner.mix.answer_tokens,
    }
    report = {
        "setup": {**result.setup, **more_setup},
        "acceptance": finalist.acceptance,
        "batches": [_batch_as_json(winner, batch) for batch in winner.batches],
        "contenders": [_finalist_as_json(result, each) for each in result.finalists],
        "notes": notes(result),
        "pays": winner.pays,
        "too_noisy": result.is_too_noisy,
        "verdict": verdict(result),
        "winner": winner.method if winner.pays else None,
        "speculative_config": winner.speculative_config,
    }
    return json.dumps(report, indent=2)


def _finalist_as_json(result: Result, finalist: Finalist) -> dict[str, object]:
    contender = finalist.contender
    return {
        "method": contender.method,
        "drafter": finalist.drafter,
        "speedup": contender.overall_gain(result.num_batches),
        "acceptance": finalist.acceptance,
        "batches": [_batch_as_json(contender, batch) for batch in contender.batches],
        "speculative_config": contender.speculative_config,
    }


def _batch_as_json(contender: Contender, batch: BatchCosts) -> dict[str, object]:
    def figures(k: int, traffic: Traffic) -> dict[str, float]:
        return {
            "tokens_per_round": traffic.lengths[k],
            "tokens_per_second": contender.speed(batch, k, traffic),
            "speedup": contender.gain(batch, k, traffic),
        }

    best_k = contender.best_k(batch)
    mix = contender.mix
    return {
        "size": batch.size,
        "best_k": best_k,
        "prompt": {name: ms * mix.prompt_tokens for name, ms in asdict(batch.prompt_token).items()},
        "no_speculation": {
            "target_ms": batch.plain.cost.ms,
            "spread": batch.plain.spread,
            "tokens_per_second": contender.speed(batch, None),
        },
        "by_k": [
            {"k": k, **asdict(contender.round_cost(batch, k, mix)), "spread": timing.spread, **figures(k, mix)}
            for k, timing in batch.rounds.items()
        ],
        "kinds": [
            {"name": kind.name, "prompts": kind.prompts, "share": kind.share, **figures(best_k, kind)}
            for kind in contender.kinds
        ],
    }


def draw(result: Result, path: Path) -> None:
    winner = result.winner.contender
    sizes = [batch.size for batch in winner.batches]
    title = "{target} on {device}".format_map(result.setup)
    with chart(path, title, inches=(9, 3.8), columns=2) as (speeds, gains):
        for k in filter(None, winner.batches[0].rounds):
            speeds.plot(sizes, [winner.speed(batch, k) for batch in winner.batches], marker=".", label=f"k = {k}")
        speeds.plot(sizes, [winner.speed(batch, None) for batch in winner.batches], "k.--", label="no speculation")
        speeds.set_ylim(bottom=0)
        for each in result.contenders:
            best = {batch.size: each.gain(batch, each.best_k(batch)) for batch in each.batches}
            gains.plot(list(best), list(best.values()), marker=".", label=each.method)
        gains.axhline(1, color="black", linestyle="--")
        gains.axhspan(gains.get_ylim()[0], PAYS, color="0.92", zorder=0, label="does not pay")
        titles = f"tokens a second with {winner.method}", "times the speed with no speculation, at the best k"
        for axes, title in zip((speeds, gains), titles, strict=True):
            axes.set(title=title, xscale="log", xlabel="batch size")
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.minorticks_off()
            axes.legend()
