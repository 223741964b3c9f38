"""What `tune` measures, and in which order."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from statistics import fmean, mean, median
from typing import Any

import numpy as np
from tqdm import tqdm

from graph_proposer.cli.tune.engine import DoesNotFit, Engine, rounds_room
from graph_proposer.cli.tune.frontend import Prompt, Rules, render
from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.cli.tune.result import BatchCosts, Cost, Result
from graph_proposer.engine.commands.serve_line import ServeLine
from graph_proposer.methods import PREFIX

PROMPTS_A_STEP = 16  # in the timing of prompts. More would cost each about the same
FEW_ROUNDS = 500  # the acceptance of that many is good to about 4 points in 100


def measure(args: argparse.Namespace, line: ServeLine, server: Any, sample: Sample) -> Result:
    sizes, k = _batch_sizes(args.batch, server), server.num_speculative_tokens
    if server.speculative_config.rejection_sample_method == "synthetic":
        raise ValueError('tune measures acceptance, and "rejection_sample_method": "synthetic" makes it up.')
    rules = Rules(
        max_prompt_tokens=server.model_config.max_model_len - rounds_room(server),
        max_answer_tokens=args.max_tokens,
        temperature=args.temperature,
        raw=args.raw,
    )
    prompts, notes = render(sample, server, line.flags, rules)
    notes += _notes_on_requests(sample, prompts)
    speculative = {"method": None} | line.speculative | {"method": PREFIX + server.speculative_config.method}

    print("Starting the engine.", file=sys.stderr)
    engine = Engine(line, server, speculative, sizes)
    try:
        answers = list(tqdm(engine.answers(prompts, sizes[-1]), "Acceptance", len(prompts), unit="prompt"))
        rounds = np.sum([answer.rounds for answer in answers], 0)  # by accepted drafts
        if not rounds.sum():
            raise ValueError("Every answer ended at its first token, so nothing was drafted.")
        if rounds.sum() < FEW_ROUNDS:
            notes.append(f"The acceptance rests on only {rounds.sum()} rounds. More prompts would make it surer.")
        answer_tokens = fmean(answer.num_tokens for answer in answers)
        batches = list(_time_batches(engine, sizes, prompts, answer_tokens, args.turns))
    finally:
        engine.shut_down()
    if len(batches) < len(sizes):
        message = f"The KV cache cannot hold {sizes[len(batches)]} of these requests"
        if not batches:
            raise ValueError(f"{message}. Try a smaller --batch.")
        notes.append(f"{message}, so no batch above {batches[-1].size} was timed.")
    setup = {
        "target": args.target,
        "device": engine.device_name,
        "drafter": engine.drafter,
        "max_num_seqs": server.scheduler_config.max_num_seqs,
        "temperature": mean(prompt.temperature for prompt in prompts),
        "prompts": len(prompts),
        "left_out": sample.left_out.count,
        "prompt_tokens": fmean(prompt.num_tokens for prompt in prompts),
        "rounds": int(rounds.sum()),
    }
    acceptance = [float(rounds[position:].sum() / rounds.sum()) for position in range(1, k + 1)]
    modules = getattr(server.speculative_config.draft_model_config.hf_config, "n_predict", None) or 1
    is_block = server.speculative_config.speculator_config.parallel_drafting
    return Result(setup, speculative, acceptance, answer_tokens, batches, notes, modules, is_block)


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


def _batch_sizes(asked: Sequence[int] | None, server: Any) -> list[int]:
    limits = server.scheduler_config
    most = limits.max_num_active_seqs or limits.max_num_seqs
    flag = "--max-num-seqs" if most == limits.max_num_seqs else "--max-num-active-seqs"
    if server.parallel_config.data_parallel_size > 1:
        raise ValueError("tune measures one engine, and each has a batch of its own. Leave out --data-parallel-size.")
    if asked and max(asked) > most:
        raise ValueError(f"--batch has {max(asked)}, and {flag} is {most}.")
    return sorted(set(asked or (min(4**power, most) for power in range(most.bit_length() + 1))))


def _time_batches(
    engine: Engine, sizes: Sequence[int], prompts: Sequence[Prompt], answer_tokens: float, turns: int
) -> Iterator[BatchCosts]:
    modes, source = [None, *range(engine.k + 1)], cycle(prompts)
    tokens = fmean(prompt.num_tokens for prompt in prompts)
    for size in sizes:
        few = min(size, PROMPTS_A_STEP, len(prompts))
        token = _median([engine.time_prompts(list(islice(source, few))) for _ in range(turns)])
        costs: dict[int | None, list[Cost]] = {mode: [] for mode in modes}
        limit = None
        try:
            # They take turns, there and back, since a machine's speed drifts and the contexts grow.
            order = [mode for turn in range(turns) for mode in modes[:: -1 if turn % 2 else 1]]
            for mode in tqdm(order, f"Batch of {size}", unit="timing"):
                if limit is None or engine.longest_answer > limit:
                    batch = list(islice(source, size))
                    engine.begin_batch(batch)
                    longest = max(prompt.num_tokens for prompt in batch)
                    limit = min(answer_tokens, engine.max_model_len - longest - engine.rounds_room)
                costs[mode].append(engine.time_round(mode))
        except DoesNotFit:
            return
        plain, *rounds = map(_median, costs.values())
        yield BatchCosts(size, Cost(token.target_ms * tokens, token.draft_ms * tokens), plain.ms, rounds)


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(median(cost.target_ms for cost in costs), median(cost.draft_ms for cost in costs))
