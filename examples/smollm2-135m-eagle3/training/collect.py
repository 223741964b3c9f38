"""Record the target's answers to random prompts, with the hidden states that the head learns from.

Answers are saved in small shards, and a run goes on from the shards that its seed already has.
Runs with different seeds can share a folder: on a CPU, one single-threaded run per core is fastest.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from prompts import random_prompt
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from graph_proposer.kernels.cpu.build import cpu_kernels

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
AUX_LAYERS = (2, 15, 27)  # vLLM's default for a target of 30 layers
ROWS, MAX_LENGTH, ANSWERS_PER_SHARD = 192, 192, 100
TEMPERATURE = 0.5  # near the greedy text that the head will draft, and still varied for a repeated prompt


def attend_by_row(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, paged: Tensor, at: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """One token a row, each at its own position `at`, so that a finished row can start its next prompt at once."""
    keys, values = paged[module.layer_idx]  # [rows, MAX_LENGTH, kv_heads, dim]: a paged cache of one block a row
    rows = torch.arange(len(at), dtype=torch.int32)
    keys[rows, at], values[rows, at] = key[:, :, 0], value[:, :, 0]
    grouped = query.reshape(len(at), keys.shape[2], -1, keys.shape[3]).float()
    out = cpu_kernels().paged_attention(grouped, keys, values, rows[:, None], at.int() + 1, module.scaling)[0]
    return out.to(query.dtype).flatten(1)[:, None], None


def prepack(linear: nn.Linear) -> None:
    packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, ROWS)
    linear.forward = lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def answers(
    rng: random.Random, temperature: float = TEMPERATURE, dtype: torch.dtype = torch.float32
) -> Iterator[dict[str, Any]]:
    AttentionInterface.register("by_row", attend_by_row)
    tokenizer = AutoTokenizer.from_pretrained(TARGET, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(TARGET, revision=REVISION, dtype=dtype, attn_implementation="by_row")
    for module in model.modules():
        if isinstance(module, nn.Linear):
            prepack(module)

    def encode(prompt: str) -> list[int]:
        chat = [{"role": "user", "content": prompt}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    # Every chat opens with the same system message, which a row computes only once.
    shared = next(i for i, (a, b) in enumerate(zip(encode("a"), encode("b"), strict=True)) if a != b)
    config = model.config
    shape = config.num_hidden_layers, 2, ROWS, MAX_LENGTH, config.num_key_value_heads, config.head_dim
    paged = torch.zeros(shape, dtype=dtype)
    # The three auxiliary states, then the normed last one, from which the target's logits follow.
    states = torch.zeros(ROWS, MAX_LENGTH, 4, config.hidden_size, dtype=torch.bfloat16)
    texts = [encode(random_prompt(rng)) for _ in range(ROWS)]
    prompt_lengths = [len(text) for text in texts]
    at = torch.zeros(ROWS, dtype=torch.long)
    while True:
        tokens = torch.tensor([text[position] for text, position in zip(texts, at.tolist(), strict=True)])
        output = model(
            tokens[:, None], position_ids=at[:, None], use_cache=False, output_hidden_states=True, paged=paged, at=at
        )
        states[torch.arange(ROWS), at] = torch.cat([output.hidden_states[i] for i in (*AUX_LAYERS, -1)], 1).bfloat16()
        logits, candidates = output.logits[:, 0].topk(10)
        sampled = candidates.gather(1, (logits / temperature).softmax(-1).multinomial(1))[:, 0].tolist()
        at += 1
        for row, (text, position) in enumerate(zip(texts, at.tolist(), strict=True)):
            if position < len(text):
                continue
            text.append(sampled[row])
            if sampled[row] == tokenizer.eos_token_id or position == MAX_LENGTH:
                yield {"tokens": torch.tensor(text), "states": states[row, :position].clone(),
                       "prompt_length": prompt_lengths[row]}  # fmt: skip
                texts[row] = encode(random_prompt(rng))
                prompt_lengths[row], at[row] = len(texts[row]), shared


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder for the shards")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shards", type=int, default=20, help=f"shards of {ANSWERS_PER_SHARD} answers for this seed")
    args = parser.parse_args()

    args.data.mkdir(parents=True, exist_ok=True)
    done = len(list(args.data.glob(f"{args.seed}-*.pt")))
    rng = random.Random(f"{args.seed}-{done}")
    torch.manual_seed(rng.getrandbits(32))
    stream = answers(rng)
    for index in range(done, args.shards):
        shard = [next(stream) for _ in range(ANSWERS_PER_SHARD)]
        path = args.data / f"{args.seed}-{index:03}.pt"
        torch.save(shard, path.with_suffix(".partial"))
        path.with_suffix(".partial").rename(path)
        print(f"{path}: {sum(len(answer['tokens']) - answer['prompt_length'] for answer in shard)} answer tokens")


if __name__ == "__main__":
    main()
