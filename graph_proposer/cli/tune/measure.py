"""What `tune` measures, and in which order."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import cycle, islice
from statistics import fmean, mean, median

import numpy as np
from tqdm import tqdm

from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.cli.tune.render import render
from graph_proposer.cli.tune.result import BatchCosts, Result, Setup
from graph_proposer.engine.commands.cost import Cost
from graph_proposer.engine.commands.frontend import Prompt
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.tune_engine import DoesNotFit, TuneEngine, room_for_a_timing

PROMPTS_A_STEP = 16  # in the timing of prompts. More would cost each about the same
FEW_ROUNDS = 500  # the acceptance of that many is good to about 4 points in 100


def measure(args: argparse.Namespace, server: Server, sample: Sample) -> Result:
    sizes = _batch_sizes(args.batch, server)
    prompts, notes = render(args, server, sample)
    notes += _notes_on_requests(sample, prompts)

    print("Starting the engine.", file=sys.stderr)
    with closing(TuneEngine(server, sizes)) as engine:
        answers = list(tqdm(engine.answers(prompts, sizes[-1]), "Acceptance", len(prompts), unit="prompt"))
        rounds = np.sum([answer.rounds for answer in answers], 0)  # by accepted drafts
        if not rounds.sum():
            raise ValueError("Every answer ended at its first token, so nothing was drafted.")
        if rounds.sum() < FEW_ROUNDS:
            notes.append(f"The acceptance rests on only {rounds.sum()} rounds. More prompts would make it surer.")
        answer_tokens = fmean(answer.num_tokens for answer in answers)
        batches = list(_time_batches(engine, server, sizes, prompts, answer_tokens, args.turns))
    if len(batches) < len(sizes):
        message = f"The KV cache cannot hold {sizes[len(batches)]} of these requests"
        if not batches:
            raise ValueError(f"{message}. Try a smaller --batch.")
        notes.append(f"{message}, so no batch above {batches[-1].size} was timed.")
    setup: Setup = {
        "target": args.target,
        "device": engine.device_name,
        "drafter": engine.drafter,
        "max_num_seqs": server.max_num_seqs,
        "temperature": mean(prompt.temperature for prompt in prompts),
        "prompts": len(prompts),
        "left_out": sample.left_out.count,
        "prompt_tokens": fmean(prompt.num_tokens for prompt in prompts),
        "rounds": int(rounds.sum()),
    }
    acceptance = [float(rounds[position:].sum() / rounds.sum()) for position in range(1, server.k + 1)]
    return Result(
        setup,
        server.speculative,
        acceptance,
        answer_tokens,
        batches,
        notes,
        server.num_mtp_modules,
        server.is_block_draft,
    )


def _notes_on_requests(sample: Sample, prompts: Sequence[Prompt]) -> list[str]:
    notes = [str(sample.left_out)] if sample.left_out.count else []
    if count := sum(request.has_later_turns for _, request in sample.requests):
        notes.append(f'Only the first of the "turns" was asked in {count} of the records. The rest need its answer.')
    temperatures = sorted(prompt.temperature for prompt in prompts)
    if temperatures[0] != temperatures[-1]:
        notes.append(
            f"The temperature is a mean. Each request has its own: {temperatures[0]:g} to {temperatures[-1]:g}."
        )
    if count := sum(prompt.has_grammar for prompt in prompts):
        notes.append(f"The grammar in {count} of the requests counts in the acceptance, but not in a round's time.")
    return notes


def _batch_sizes(asked: Sequence[int] | None, server: Server) -> list[int]:
    most = server.largest_batch
    flag = "--max-num-seqs" if most == server.max_num_seqs else "--max-num-active-seqs"
    if asked and max(asked) > most:
        raise ValueError(f"--batch has {max(asked)}, and {flag} is {most}.")
    return sorted(set(asked or (min(4**power, most) for power in range(most.bit_length() + 1))))


def _time_batches(
    engine: TuneEngine,
    server: Server,
    sizes: Sequence[int],
    prompts: Sequence[Prompt],
    answer_tokens: float,
    turns: int,
) -> Iterator[BatchCosts]:
    """Stops at the first size that the KV cache cannot hold."""
    modes = [None, *range(server.k + 1)]  # no speculation, and each k
    source = cycle(prompts)
    tokens = fmean(prompt.num_tokens for prompt in prompts)
    for size in sizes:
        few = min(size, PROMPTS_A_STEP, len(prompts))
        per_token = _median([engine.time_prompts(list(islice(source, few))) for _ in range(turns)])
        costs: dict[int | None, list[Cost]] = {mode: [] for mode in modes}
        limit = None  # of an answer's length, past which the batch starts again
        try:
            # They take turns, there and back, since a machine's speed drifts and the contexts grow.
            order = [mode for turn in range(turns) for mode in modes[:: -1 if turn % 2 else 1]]
            for mode in tqdm(order, f"Batch of {size}", unit="timing"):
                if limit is None or engine.longest_answer > limit:
                    batch = list(islice(source, size))
                    engine.begin_batch(batch)
                    longest = max(prompt.num_tokens for prompt in batch)
                    limit = min(answer_tokens, engine.max_model_len - longest - room_for_a_timing(server))
                costs[mode].append(engine.time_round(mode))
        except DoesNotFit:
            return
        plain, *rounds = map(_median, costs.values())
        yield BatchCosts(size, Cost(per_token.target_ms * tokens, per_token.draft_ms * tokens), plain.ms, rounds)


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(median(cost.target_ms for cost in costs), median(cost.draft_ms for cost in costs))
