"""Tokens a second end to end, one request at a time: graph_eagle3 against other engines, taking turns."""

import argparse
import json
import os
from collections import Counter, defaultdict
from typing import Any

from acceptance import EDITS, PROMPTS, as_text, start_engine

from graph_proposer.host import clock

OURS = "graph_eagle3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", nargs="+", choices=["none", "eagle3"], help="no speculation, or stock's")
    parser.add_argument("--options", type=json.loads, help="speculator_options, as JSON")
    parser.add_argument("-k", type=int, default=3, help="draft tokens a round")
    parser.add_argument("--edits", action="store_true", help="also take the prompts that edit or quote")
    parser.add_argument("--every", type=int, default=2, help="take every nth prompt")
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # for the clock, which has to see the engines' kernels
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    engines = {
        name: start_engine(name, 1, args.options if name == OURS else None, args.k) for name in (*args.against, OURS)
    }
    kinds = {"chat": PROMPTS[:: args.every]} | ({"edits": EDITS[:: args.every]} if args.edits else {})
    totals, same = race(engines, kinds, args.max_tokens)

    print(f"{'prompts':8}{'method':14}{'tokens a step':>14}{'tokens/s':>10}{'ours / this':>13}")
    for kind in [*kinds, "both"] if args.edits else kinds:
        speeds = {name: totals[kind, name]["tokens"] / totals[kind, name]["seconds"] for name in engines}
        for name, speed in speeds.items():
            length = totals[kind, name]["tokens"] / totals[kind, name]["steps"]
            print(f"{kind:8}{name:14}{length:14.2f}{speed:10.1f}{speeds[OURS] / speed:13.2f}")
    print(f"All engines wrote the same text for {sum(same)} of {len(same)} prompts.")


def race(engines: dict[str, Any], kinds: dict[str, list[str]], max_tokens: int) -> tuple[dict[Any, Any], list[bool]]:
    """Tokens, steps and seconds by kind of prompt and engine, and for each prompt whether the texts agree."""
    totals, same, names = defaultdict(Counter), [], list(engines)
    for llm in engines.values():
        answer(llm, "Warm up.", 8)
    for turn, (kind, prompt) in enumerate((key, each) for key in kinds for each in kinds[key]):
        texts = set()
        for name in (names[(turn + place) % len(names)] for place in range(len(names))):
            start = clock.now()
            tokens, steps = answer(engines[name], prompt, max_tokens)
            seconds = clock.now() - start
            texts.add(tuple(tokens))
            for key in ((kind, name), ("both", name)):
                totals[key].update(tokens=len(tokens), seconds=seconds, steps=steps)
        same.append(len(texts) == 1)
    return totals, same


def answer(llm: Any, prompt: str, max_tokens: int) -> tuple[list[int], int]:
    """Its tokens, and the steps that gave any, the prompt's included. Engines in one process share their metrics."""
    from vllm import SamplingParams

    engine, tokenizer, outputs = llm.llm_engine, llm.get_tokenizer(), []
    request = {"type": "token", "prompt_token_ids": tokenizer.encode(as_text(tokenizer, prompt))}
    engine.add_request("race", request, SamplingParams(temperature=0, max_tokens=max_tokens))
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return list(outputs[-1].outputs[0].token_ids), len(outputs)


if __name__ == "__main__":
    main()
