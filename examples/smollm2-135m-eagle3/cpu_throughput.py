"""Tokens a second on vLLM's CPU backend, one request at a time: graph_eagle3 against stock's eagle3 and suffix.

The engines take turns in one process. Any time that goes to emulating Triton is left out.
"""

import argparse
import json
import os
from contextlib import nullcontext
from typing import Any

from acceptance import HERE, REVISIONS, TARGET
from race import Prompt, race

SETTING = {"head_steps": 1, "lookup": 2, "history": "shared"}  # what `tune` picked on the last 36 prompts, in float32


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


def main() -> None:
    args = parse_arguments()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    contenders = [(method, k, None) for method, values in args.rivals.items() for k in values]
    contenders.append(("graph_eagle3", args.k, {"strict": True} | args.options))
    engines = {f"{method}, k={k}": start_engine(method, k, options, args) for method, k, options in contenders}
    records = map(json.loads, (HERE / "mixed_prompts.jsonl").read_text("utf-8").splitlines()[: args.count])
    race(engines, [Prompt(record["prompt"], ["mix", record["category"]]) for record in records], args.max_tokens)


if __name__ == "__main__":
    main()
