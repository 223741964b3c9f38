"""Tokens a second on vLLM's CPU backend, one request at a time: graph_eagle3 against stock's eagle3 and suffix.

The engines take turns in one process. Any time that goes to emulating Triton is left out.
"""

import argparse
import json
import os
from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import Any

from acceptance import HERE, REVISIONS, TARGET, as_text

SETTING = {"head_steps": 1, "lookup": 2, "history": "shared"}  # what `tune` picked on the last 36 prompts
MIX = "mix"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", type=int, default=4, help="our k")
    parser.add_argument("--options", type=json.loads, default=SETTING, help="our speculator_options, as JSON")
    parser.add_argument(
        "--rivals", type=json.loads, default={"eagle3": [1, 2], "suffix": [3]}, help="each method's values of k"
    )
    parser.add_argument("--count", type=int, default=36, help="prompts, in equal shares of chat, edits and templates")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--dtype", default="float32", help="bfloat16 suits a CPU with AVX-512 BF16 or AMX")
    parser.add_argument("--compile-target", action="store_true", help="as a server does. It takes minutes an engine")
    return parser.parse_args()


def start_engine(method: str, k: int, options: dict[str, Any] | None, args: argparse.Namespace) -> Any:
    from vllm import LLM

    from graph_proposer.engine.commands.bench_engine import compiling_only_the_draft

    speculative = {"method": method, "num_speculative_tokens": k, "speculator_options": options}
    if method.endswith("eagle3"):
        speculative |= {"model": str(HERE)}
    with nullcontext() if args.compile_target else compiling_only_the_draft():
        return LLM(
            TARGET,
            revision=REVISIONS[TARGET],
            dtype=args.dtype,
            max_model_len=512,
            max_num_seqs=1,
            max_num_batched_tokens=256,
            kv_cache_memory_bytes=1 << 26,
            kernel_config={"enable_jit_warmup": False},
            speculative_config=speculative,
        )


def answer(llm: Any, prompt: str, max_tokens: int) -> tuple[tuple[int, ...], int]:
    """Returns its tokens, and the steps that gave any, the prompt's included."""
    from vllm import SamplingParams

    engine, tokenizer = llm.llm_engine, llm.get_tokenizer()
    request = {"type": "token", "prompt_token_ids": tokenizer.encode(as_text(tokenizer, prompt, opened=False))}
    engine.add_request("race", request, SamplingParams(temperature=0, max_tokens=max_tokens))
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return tuple(outputs[-1].outputs[0].token_ids), len(outputs)


def main() -> None:
    args = parse_arguments()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from graph_proposer.host import clock

    contenders = [(method, k, None) for method, values in args.rivals.items() for k in values]
    contenders.append(("graph_eagle3", args.k, {"strict": True} | args.options))
    engines = {f"{method}, k={k}": start_engine(method, k, options, args) for method, k, options in contenders}
    names = list(engines)
    for llm in engines.values():  # which also takes our round past its first checks against stock
        answer(llm, "Count from one to twenty.", 24)

    lines = (HERE / "mixed_prompts.jsonl").read_text("utf-8").splitlines()[: args.count]
    totals: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    num_same = 0
    for turn, record in enumerate(map(json.loads, lines)):
        texts = set()
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = clock.now()
            tokens, steps = answer(engines[name], record["prompt"], args.max_tokens)
            seconds = clock.now() - start
            texts.add(tokens)
            for kind in (MIX, record["category"]):
                totals[kind][name].update(tokens=len(tokens), steps=steps, seconds=seconds)
        num_same += len(texts) == 1

    print(f"{'prompts':11}{'method':20}{'tokens a step':>14}{'tokens/s':>10}{'ours / this':>13}")
    for kind, of_kind in totals.items():
        speeds = {name: of_kind[name]["tokens"] / of_kind[name]["seconds"] for name in names}
        for name, speed in speeds.items():
            length = of_kind[name]["tokens"] / of_kind[name]["steps"]
            print(f"{kind:11}{name:20}{length:14.2f}{speed:10.1f}{speeds[names[-1]] / speed:13.2f}")
    print(f"All engines wrote the same text for {num_same} of {len(lines)} prompts.")


if __name__ == "__main__":
    main()
