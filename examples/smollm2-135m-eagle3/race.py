"""Has several engines of one process answer the same prompts in turns, and prints their tokens a second."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from acceptance import as_text

from graph_proposer.host import clock


class Prompt(NamedTuple):
    text: str
    rows: Sequence[str]  # the rows of the table in which it counts
    opened: bool = False  # whether the answer starts with the prompt's code fence


def race(engines: dict[str, Any], prompts: Sequence[Prompt], max_tokens: int) -> None:
    """The last engine is ours. Any time that goes to emulating Triton is left out."""
    names = list(engines)
    for llm in engines.values():  # which also takes our round past its first checks against stock
        answer(llm, Prompt("Count from one to twenty.", rows=()), 24)

    totals: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    num_same = 0
    for turn, prompt in enumerate(prompts):
        texts = set()
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = clock.now()
            tokens, steps = answer(engines[name], prompt, max_tokens)
            seconds = clock.now() - start
            texts.add(tokens)
            for row in prompt.rows:
                totals[row][name].update(tokens=len(tokens), steps=steps, seconds=seconds)
        num_same += len(texts) == 1

    print(f"{'prompts':11}{'method':20}{'tokens a step':>14}{'tokens/s':>10}{'ours / this':>13}")
    for row, of_row in totals.items():
        speeds = {name: of_row[name]["tokens"] / of_row[name]["seconds"] for name in names}
        for name, speed in speeds.items():
            length = of_row[name]["tokens"] / of_row[name]["steps"]
            print(f"{row:11}{name:20}{length:14.2f}{speed:10.1f}{speeds[names[-1]] / speed:13.2f}")
    print(f"All engines wrote the same text for {num_same} of {len(prompts)} prompts.")


def answer(llm: Any, prompt: Prompt, max_tokens: int) -> tuple[tuple[int, ...], int]:
    """Returns the answer's tokens, and the steps that gave any, the prompt's included."""
    from vllm import SamplingParams

    engine, tokenizer = llm.llm_engine, llm.get_tokenizer()
    token_ids = tokenizer.encode(as_text(tokenizer, prompt.text, opened=prompt.opened))
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens)
    engine.add_request("race", {"type": "token", "prompt_token_ids": token_ids}, sampling)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return tuple(outputs[-1].outputs[0].token_ids), len(outputs)
