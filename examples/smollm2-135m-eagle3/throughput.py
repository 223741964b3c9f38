"""Tokens a second end to end, one request at a time: graph_eagle3 against other engines, taking turns."""

import argparse
import json
import os

from acceptance import EDITS, PROMPTS, start_engine
from race import Prompt, race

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
    total = ["both"] if args.edits else []
    prompts = [Prompt(text, [*total, kind], opened=True) for kind, texts in kinds.items() for text in texts]
    race(engines, prompts, args.max_tokens)


if __name__ == "__main__":
    main()
