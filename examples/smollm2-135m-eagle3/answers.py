"""Write answers as JSON Lines, in place of the log that a real server would have. The target asks the questions too."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).with_name("training")))
from collect import REVISION, ROWS, TARGET, answers


def questions(tokenizer: Any) -> Iterator[str]:
    """Given only the start of a user's turn, a chat model goes on as the users in its training did."""
    model = AutoModelForCausalLM.from_pretrained(TARGET, revision=REVISION, dtype=torch.bfloat16)
    start = tokenizer(["<|im_start|>user\n"] * ROWS, return_tensors="pt")
    while True:
        tokens = model.generate(**start, do_sample=True, max_new_tokens=28)[:, start.input_ids.shape[1] :]
        for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
            if sentences := re.match(r".{20,}[.?!]", text, re.S):
                yield sentences[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TARGET, revision=REVISION)
    with args.output.open("w", encoding="utf-8") as file:
        for answer in islice(answers(questions(tokenizer).__next__, torch.bfloat16), args.count):
            text = tokenizer.decode(answer["tokens"][answer["prompt_length"] :], skip_special_tokens=True)
            print(json.dumps({"response": text}), file=file, flush=True)


if __name__ == "__main__":
    main()
