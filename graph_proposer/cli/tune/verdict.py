"""What `tune`'s result means for the operator, in sentences."""

import math
from collections.abc import Iterator

from graph_proposer.cli.tune.contender import AS_GOOD, PAYS, Contender
from graph_proposer.cli.tune.result import Result
from graph_proposer.cli.tune.timing import FEWEST_TURNS
from graph_proposer.engine.commands.serve_line import SUFFIX
from graph_proposer.families import PREFIX
from graph_proposer.serving.report.advice import LIKELY_CAUSES

POOR = 0.3  # acceptance at the first position. Sound heads have about twice that
FEW_ROUNDS = 500  # the acceptance of that many is good to about 4 points in 100
HOW_TO_GET_A_HEAD = (
    "The model has no head, so only stock's suffix was tried, and that helps only where text repeats. For chat, look "
    "on Hugging Face for an EAGLE-3, DFlash or DSpark head for this very model, or take a small model of its family, "
    "and give it to tune as HEAD. The `speculators` package can train one."
)


def verdict(result: Result) -> str:
    winner = result.winner.contender
    sentences = [*_on_a_win(result, winner)] if winner.pays else [*_on_no_gain(result)]
    if not result.has_spread:
        sentences.append(f"With fewer than {FEWEST_TURNS} --turns, the noise in the timings is unknown.")
    elif result.is_too_noisy:
        sentences.append(
            f"The timings are too noisy to judge: a speed-up may be off by "
            f"{max(map(result.margin, result.contenders)):.0%}. Run tune on an idle machine, or with more --turns."
        )
    return " ".join(sentences)


def notes(result: Result) -> list[str]:
    return [*result.notes, *_caveats(result)]


def _on_no_gain(result: Result) -> Iterator[str]:
    gain = max(each.gain(batch, k) for each in result.contenders for batch in each.batches for k in batch.rounds if k)
    if gain >= PAYS:
        yield (
            f"Speculation can give the mix {gain:.2f}x the speed, but only by slowing a kind of traffic by more than "
            "--max-loss. Raise that, or serve without --speculative-config."
        )
        return
    yield f"Speculation does not pay: at best it gives {gain:.2f}x the speed. Serve without --speculative-config."
    first = result.finalists[0]
    if first.contender.method == SUFFIX:
        return
    if first.acceptance[0] < POOR:
        yield f"Only {first.acceptance[0]:.0%} of first drafts are accepted. {LIKELY_CAUSES}"
    else:
        yield "Drafts are accepted, but making and verifying them takes too long."


def _on_a_win(result: Result, winner: Contender) -> Iterator[str]:
    if len(result.finalists) > 1:
        yield f"{_name(winner)} wins."
        for other in result.contenders:
            if other is not winner:
                yield from _against(result, winner, other)

    gains = {batch.size: winner.gain(batch, winner.best_k(batch)) for batch in winner.batches}
    best_size = max(gains, key=lambda size: gains[size])
    yield f"Speculation gives up to {gains[best_size]:.2f}x the speed, in a batch of {best_size}."
    if idle := [batch.size for batch in winner.batches if not winner.best_k(batch)]:
        speed = min(gains[size] for size in idle)
        yield f"It does not pay in batches of {_listed(idle)}, where k = 0 keeps {speed:.2f}x the speed."
    else:
        yield f"It pays in batches of {_listed(list(gains))}."
    if result.largest_k in map(winner.best_k, winner.batches):
        yield "A larger -k may gain more."


def _against(result: Result, winner: Contender, other: Contender) -> Iterator[str]:
    """Says where the loser is as fast as the winner, or faster."""
    margin = math.hypot(result.margin(winner), result.margin(other))
    ratios = [
        other.overall_gain(result.num_batches, theirs) / winner.overall_gain(result.num_batches, ours)
        for ours, theirs in zip(winner.traffic, other.traffic, strict=True)
    ]
    on_the_mix, *on_kinds = ratios
    if abs(on_the_mix - 1) <= margin:
        yield f"{_name(other)} is within the noise of it."
    elif on_the_mix > 1 and other.pays:
        yield (
            f"{_name(other)} is {on_the_mix - 1:.0%} faster on the mix, but slows a kind of traffic by more than "
            "--max-loss."
        )
    for kind, ratio in zip(winner.kinds, on_kinds, strict=True):
        if ratio * AS_GOOD > 1 + margin:
            yield f"On {kind.name!r}, {_name(other)} is {ratio - 1:.0%} faster."


def _caveats(result: Result) -> Iterator[str]:
    winner = result.winner.contender
    if result.contenders[0].method == SUFFIX:
        yield HOW_TO_GET_A_HEAD
    if (rounds := sum(result.winner.rounds)) < FEW_ROUNDS:
        yield f"The acceptance rests on only {rounds} rounds. More prompts would make it surer."
    if not winner.pays:
        return
    if (timed := winner.batches[-1].size) < result.largest_batch:
        yield (
            f"No batch above {timed} was timed, and the server may run {result.largest_batch}. vLLM would keep the "
            f"last k there, so time larger ones with --batch, or serve with --max-num-seqs {timed}."
        )
    if winner.speculative.get("enable_adaptive_verification"):
        yield "The figures are without adaptive verification. It stays in the line, and takes the place of a schedule."
    if _shares_answers(winner):
        yield (
            "Stock's suffix drafts from every user's answers and ignores cache_salt, so timing can show one user what "
            'another was told. To stop that, give tune and the server "suffix_decoding_corpus_tokens": 0.'
        )
        options = result.contenders[0].speculative.get("speculator_options")
        if isinstance(options, dict) and "history" not in options:
            yield 'With "history" in speculator_options, our method drafts from earlier answers too. It was not tried.'


def _shares_answers(contender: Contender) -> bool:
    limits = "suffix_decoding_corpus_tokens", "suffix_decoding_max_cached_requests"
    return contender.method == SUFFIX and all(str(contender.speculative.get(limit)) != "0" for limit in limits)


def _name(contender: Contender) -> str:
    return f"`{contender.method}`" if contender.method.startswith(PREFIX) else f"vLLM's own `{contender.method}`"


def _listed(sizes: list[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} and {last}" if others else last
