"""Qwen3-30B-A3B on four NPUs, offline. MODEL and HEAD in the environment may name local folders."""

import argparse
import os

from vllm import LLM, SamplingParams

PROMPTS = ["The capital of France is", "Write a haiku about rain."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--enforce-eager", action="store_true", help="no graphs, for the target or the draft")
    enforce_eager = parser.parse_args().enforce_eager

    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    llm = LLM(
        os.environ.get("MODEL", "Qwen/Qwen3-30B-A3B"),
        tensor_parallel_size=4,
        enforce_eager=enforce_eager,
        speculative_config={
            "method": "graph_eagle3",
            "model": os.environ.get("HEAD", "AngelSlim/Qwen3-a3B_eagle3"),
            "num_speculative_tokens": 3,
        },
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    for output in llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=64)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")


if __name__ == "__main__":
    main()
