"""Measure acceptance length offline: greedy, on prompts that the head's training never saw.

With a draft_model method, the head's target drafts for its larger sibling instead.
"""

import argparse
import json
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from training.prompts import random_prompt

HERE = Path(__file__).parent
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
REVISIONS = {
    TARGET: "12fd25f77366fa6b3b4b768ec3050bf629380bac",  # the one that the head was trained for
    LARGER_TARGET: "a10cc1512eabd3dde888204e902eca88bddb4951",
}
PROMPTS = (HERE / "unseen_prompts.txt").read_text(encoding="utf-8").splitlines()
EDITS = [json.loads(line)["prompt"] for line in (HERE / "editing_prompts.jsonl").read_text("utf-8").splitlines()]


def start_engine(method: str, max_num_seqs: int, options: dict[str, Any] | None = None, k: int = 3) -> Any:
    os.environ.setdefault("GRAPH_PROPOSER_HOST", "1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import LLM  # after the above, which vLLM reads as it loads

    target, draft = (LARGER_TARGET, TARGET) if method.endswith("draft_model") else (TARGET, str(HERE))
    speculative = {"method": method, "model": draft, "num_speculative_tokens": k, "speculator_options": options}
    return LLM(
        target,
        revision=REVISIONS[target],
        dtype="float32",
        max_model_len=4608,
        max_num_seqs=max_num_seqs,
        disable_log_stats=False,
        speculative_config=None if method == "none" else speculative | {"revision": REVISIONS.get(draft)},
    )


def as_text(tokenizer: Any, prompt: str, history: Sequence[dict[str, str]] = (), *, opened: bool = True) -> str:
    """If the prompt has a block of code, the answer starts with its fence, as an editor would start it.

    Left alone, so small a model often explains the edit, or writes a program that would make it.
    """
    chat = [*history, {"role": "user", "content": prompt}]
    fences = re.findall(r"```\w+\n", prompt) if opened else []
    return "".join([tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False), *fences[:1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--method", default="graph_eagle3", choices=["graph_eagle3", "eagle3", "graph_draft_model", "draft_model"]
    )
    parser.add_argument("--options", type=json.loads, help="speculator_options, as JSON")
    parser.add_argument("-k", type=int, default=3, help="draft tokens a round")
    parser.add_argument("--edits", action="store_true", help="take the prompts that edit or quote, and not plain chat")
    parser.add_argument("--free", action="store_true", help="do not start an answer with the prompt's code fence")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--every", type=int, default=1, help="take every nth prompt")
    parser.add_argument("--history", type=int, default=0, help="tokens of earlier conversation before each prompt")
    args = parser.parse_args()

    llm = start_engine(args.method, len(PROMPTS), args.options, args.k)
    from vllm import SamplingParams

    history = earlier_turns(llm.get_tokenizer(), args.history)
    prompts = (EDITS if args.edits else PROMPTS)[:: args.every]
    texts = [as_text(llm.get_tokenizer(), prompt, history, opened=not args.free) for prompt in prompts]
    llm.generate(texts, SamplingParams(temperature=0, max_tokens=args.max_tokens))
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    rounds = metrics["vllm:spec_decode_num_drafts"].value
    shares = [count / rounds for count in metrics["vllm:spec_decode_num_accepted_tokens_per_pos"].values]
    print(json.dumps({"acceptance_length": 1 + sum(shares), "per_position": shares, "rounds": rounds}))


def earlier_turns(tokenizer: Any, length: int) -> list[dict[str, str]]:
    """One exchange in which the user pastes `length` tokens of notes."""
    if not length:
        return []
    rng = random.Random(0)
    notes = tokenizer.decode(tokenizer.encode("\n".join(random_prompt(rng) for _ in range(length)))[:length])
    return [
        {"role": "user", "content": f"Here are questions for another day:\n{notes}"},
        {"role": "assistant", "content": "Noted. What would you like to ask now?"},
    ]


if __name__ == "__main__":
    main()
