"""What `tune` does with one engine: it answers the prompts, and then times the rounds."""

import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from typing import TypeVar

from tqdm import tqdm

from graph_proposer.cli.tune.timing import BatchCosts, Timing
from graph_proposer.engine.commands.cost import Cost
from graph_proposer.engine.commands.environment import prepare_to_measure
from graph_proposer.engine.commands.frontend import Prompt
from graph_proposer.engine.commands.serve_line import ServeLine
from graph_proposer.engine.commands.tune_engine import Answer, DoesNotFit, TuneEngine
from graph_proposer.engine.commands.variant import Variant

PROMPTS_A_STEP = 16  # in the timing of prompts. More would cost each about the same
WAVES = 8  # a draft that learns from finished answers gets the prompts in at least this many parts

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Plan:
    line: ServeLine
    prompts: Sequence[Prompt]
    sizes: Sequence[int]
    turns: int
    variants: Sequence[Variant] | None  # whose drafts to record. With None the drafts are verified, as in a server


@dataclass(frozen=True)
class Trial:
    device: str
    drafter: str
    answers: list[Answer]  # in the order of the prompts
    batches: list[BatchCosts]


def in_own_process(work: Callable[[Plan], Outcome], plan: Plan) -> Outcome:
    """A device gets all of an engine's memory back only when the process ends."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, initializer=prepare_to_measure, max_tasks_per_child=1) as pool:
        try:
            return pool.submit(work, plan).result()
        except BrokenProcessPool:
            raise ValueError("The engine's process died, perhaps because the machine ran out of memory.") from None


def run_trial(plan: Plan) -> Trial:
    print(f"Starting an engine with {plan.line.speculative['method']}.", file=sys.stderr)
    with closing(TuneEngine(plan.line, plan.sizes)) as engine:
        at_once = plan.sizes[-1]
        if engine.learns_from_answers:
            at_once = min(at_once, max(1, len(plan.prompts) // WAVES))
        # The answers come first, and each prompt is asked once, so that no draft can know its answer beforehand.
        ending = engine.answers(plan.prompts, at_once, plan.variants)
        by_prompt = dict(tqdm(ending, "Answers", len(plan.prompts), unit="prompt"))
        answers = [by_prompt[index] for index in range(len(plan.prompts))]
        if all(answer.num_tokens <= 1 for answer in answers):
            raise ValueError("Every answer ended at its first token, so nothing was drafted.")
        batches = list(_time_batches(engine, plan, fmean(answer.num_tokens for answer in answers)))
    if not batches:
        raise ValueError(f"The KV cache cannot hold {plan.sizes[0]} of these requests. Try a smaller --batch or -k.")
    return Trial(engine.device_name, engine.drafter, answers, batches)


def _time_batches(engine: TuneEngine, plan: Plan, answer_tokens: float) -> Iterator[BatchCosts]:
    """Stops at the first size that the KV cache cannot hold."""
    modes = [None, *engine.ks]  # no speculation, and each k
    source = cycle(random.Random(0).sample(plan.prompts, len(plan.prompts)))  # so that a batch mixes the kinds
    for size in plan.sizes:
        few = min(size, PROMPTS_A_STEP, len(plan.prompts))
        prompt_token = Timing.of([engine.time_prompts(list(islice(source, few))) for _ in range(plan.turns)])
        costs: dict[int | None, list[Cost]] = {mode: [] for mode in modes}
        limit = None  # of an answer's length, past which the batch starts again
        try:
            # They take turns, there and back, since a machine's speed drifts and the contexts grow.
            order = [mode for turn in range(plan.turns) for mode in modes[:: -1 if turn % 2 else 1]]
            for mode in tqdm(order, f"Batch of {size}", unit="timing"):
                if limit is None or engine.longest_answer > limit:
                    batch = list(islice(source, size))
                    engine.begin_batch(batch)
                    limit = min(answer_tokens, engine.max_prompt_len - max(prompt.num_tokens for prompt in batch))
                costs[mode].append(engine.time_round(mode))
        except DoesNotFit:
            return
        yield BatchCosts(size, prompt_token.cost, Timing.of(costs[None]), {k: Timing.of(costs[k]) for k in engine.ks})
