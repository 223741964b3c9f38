"""Write the target's answers to templated prompts as JSON Lines, in place of the log that a real server would have."""

import argparse
import json
import random
import sys
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).with_name("training")))
from collect import REVISION, TARGET, answers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, default=2500)
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TARGET, revision=REVISION)
    with args.output.open("w", encoding="utf-8") as file:
        for answer in islice(answers(random.Random(0), temperature=1, dtype=torch.bfloat16), args.count):
            text = tokenizer.decode(answer["tokens"][answer["prompt_length"] :], skip_special_tokens=True)
            print(json.dumps({"response": text}), file=file, flush=True)


if __name__ == "__main__":
    main()
