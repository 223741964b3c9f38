"""`tune`'s result as text, as JSON and as a picture."""

import json
import shlex
import textwrap
from dataclasses import asdict
from pathlib import Path

from graph_proposer.cli.output_files import chart
from graph_proposer.cli.tune.result import PAYS, BatchCosts, Result
from graph_proposer.serving.report.advice import LIKELY_CAUSES

BAR = 40  # characters of the longest bar
POOR = 0.3  # acceptance at the first position. Sound heads have about twice that


def verdict(result: Result) -> str:
    if result.speculative_config is None:
        gain = max(result.gain(batch, k) for batch in result.batches for k in range(1, len(batch.rounds)))
        text = f"Speculation does not pay: at best it gives {gain:.2f}x the speed. Serve without --speculative-config."
        if result.acceptance[0] < POOR:
            return f"{text} Only {result.acceptance[0]:.0%} of first drafts are accepted. {LIKELY_CAUSES}"
        return f"{text} Drafts are accepted, but making and verifying them takes too long."
    gains = {batch.size: result.gain(batch, result.best_k(batch)) for batch in result.batches}
    best_size = max(gains, key=lambda size: gains[size])
    if idle := [batch for batch in result.batches if not result.best_k(batch)]:
        ranges = " and ".join(f"{first} to {last}" for first, last, k in result.schedule if not k)
        speed = min(gains[batch.size] for batch in idle)
        text = f"It stops paying in batches of {ranges}, where k = 0 keeps {speed:.2f}x the speed."
    else:
        text = f"It pays at every batch size up to {max(gains)}."
    if len(result.acceptance) in map(result.best_k, result.batches):
        text += " A larger -k may gain more."
    return f"Speculation gives up to {gains[best_size]:.2f}x the speed, in a batch of {best_size}. {text}"


def as_text(result: Result) -> str:
    setup = result.setup
    lines = [
        f"{setup['target']!r} on {setup['device']}, drafted by {setup['drafter']}",
        f"{setup['prompts']} prompts of {setup['prompt_tokens']:.0f} tokens and answers of {result.answer_tokens:.0f} "
        f"on average, at temperature {setup['temperature']:g}",
        f"Acceptance by position, in {setup['rounds']} rounds: " + ", ".join(f"{x:.0%}" for x in result.acceptance),
        "",
        "batch     k  target ms  draft ms  tokens a round  tokens/s  speed-up",
    ]
    top_gain = max(1, *(result.gain(batch, k) for batch in result.batches for k in range(len(batch.rounds))))
    for batch in result.batches:
        lines += [_row(result, batch, k, top_gain) for k in (None, *range(len(batch.rounds)))]
        lines.append("")
    lines += [textwrap.fill(text, 110, break_on_hyphens=False) for text in (*result.notes, verdict(result))]
    if config := result.speculative_config:
        lines += [
            "Give `vllm serve` this, in place of any speculative flags:",
            "",
            f"--speculative-config {shlex.quote(json.dumps(config))}",
        ]
    return "\n".join(lines)


def _row(result: Result, batch: BatchCosts, k: int | None, top_gain: float) -> str:
    if k is None:
        gain = 1.0
        costs = f"{batch.size:5d}  none  {batch.plain_ms:9.1f}  {'':8}"
    else:
        gain = result.gain(batch, k)
        costs = f"{'':5}  {k:4d}  {batch.rounds[k].target_ms:9.1f}  {batch.rounds[k].draft_ms:8.1f}"
    bar = ("-" if k is None else "#") * round(BAR * gain / top_gain)
    if k and k == result.best_k(batch):
        bar += " best"
    return f"{costs}  {result.length(k or 0):14.2f}  {result.speed(batch, k):8.1f}  {gain:7.2f}x  {bar}"


def as_json(result: Result) -> str:
    batches = [
        {
            "size": batch.size,
            "best_k": result.best_k(batch),
            "prompt": asdict(batch.prompt),
            "no_speculation": {"target_ms": batch.plain_ms, "tokens_per_second": result.speed(batch, None)},
            "by_k": [
                {"k": k, **asdict(cost), "tokens_per_round": result.length(k)}
                | {"tokens_per_second": result.speed(batch, k), "speedup": result.gain(batch, k)}
                for k, cost in enumerate(batch.rounds)
            ],
        }
        for batch in result.batches
    ]
    report = {
        "setup": {**result.setup, "answer_tokens": result.answer_tokens},
        "acceptance": result.acceptance,
        "batches": batches,
        "notes": result.notes,
        "pays": result.speculative_config is not None,
        "verdict": verdict(result),
        "speculative_config": result.speculative_config,
    }
    return json.dumps(report, indent=2)


def draw(result: Result, path: Path) -> None:
    sizes = [batch.size for batch in result.batches]
    title = "{target} on {device}".format_map(result.setup)
    with chart(path, title, inches=(9, 3.8), columns=2) as (speeds, gains):
        for k in range(1, len(result.acceptance) + 1):
            speeds.plot(sizes, [result.speed(batch, k) for batch in result.batches], marker=".", label=f"k = {k}")
            gains.plot(sizes, [result.gain(batch, k) for batch in result.batches], marker=".")
        speeds.plot(sizes, [result.speed(batch, None) for batch in result.batches], "k.--", label="no speculation")
        speeds.set_ylim(bottom=0)
        gains.axhline(1, color="black", linestyle="--")
        gains.axhspan(gains.get_ylim()[0], PAYS, color="0.92", zorder=0, label="does not pay")
        for axes, title in ((speeds, "tokens a second"), (gains, "times the speed with no speculation")):
            axes.set(title=title, xscale="log", xlabel="batch size")
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.minorticks_off()
            axes.legend()
