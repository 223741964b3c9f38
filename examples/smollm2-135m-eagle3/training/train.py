"""Distil the target into an EAGLE-3 head, from the shards of collect.py. A stopped run resumes from its checkpoint.

The head is graph-proposer's own module. Its embedding and output layer are the target's and stay frozen, which is
what lets a few hundred thousand tokens suffice.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from collect import REVISION, TARGET
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from graph_proposer.families.eagle3.maths import Eagle3, Eagle3Weights
from graph_proposer.round.operators.portable import Dense, Layer, Operators
from graph_proposer.round.projection import every_row
from graph_proposer.round.sharding import VocabShard
from graph_proposer.round.weights import LayerWeights

DRAFT_VOCAB, MLP_WIDTH, ANSWERS_PER_BATCH, HELD_OUT = 4096, 1536, 6, 96
LEARNING_RATE, WEIGHT_DECAY = 1.5e-3, 0.1
SHARPNESS = 2.0  # of the teacher's distribution: a greedy draft only has to find the best token
STATE_LOSS = 2.0  # matching the target's last state says more about each position than its top tokens do
INPUT_NOISE = 0.2
UNROLL_FROM = 0.55  # the share of training that sees only the first step, at a third of the cost

Answer = dict[str, Any]


class OneDnnLinear(torch.autograd.Function):
    """F.linear through oneDNN, which trains half again as fast as the default BLAS on AMD cores."""

    @staticmethod
    def product(x: Tensor, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), None, "none", [], "")

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return OneDnnLinear.product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return (
            OneDnnLinear.product(grad, weight.T) if for_x else None,
            grad.flatten(0, -2).T @ x.flatten(0, -2) if for_weight else None,
        )


class TrainingOperators(Operators):
    def linear(self, dense: Dense) -> Layer:
        return lambda x: OneDnnLinear.apply(x, dense.weight)


class Student(nn.Module):
    def __init__(self, target: Any, answers: list[Answer]) -> None:
        super().__init__()
        self.config = config = target.config
        hidden, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
        shapes = {
            "fc": (hidden, 3 * hidden),
            "qkv_proj": (hidden + 2 * kv_width, 2 * hidden),
            "o_proj": (hidden, hidden),
            "gate_up_proj": (2 * MLP_WIDTH, hidden),
            "down_proj": (hidden, MLP_WIDTH),
        }
        self.linears = nn.ParameterDict({name: torch.randn(shape) * 0.015 for name, shape in shapes.items()})
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm", "norm")
        self.norms = nn.ParameterDict({name: torch.ones(hidden) for name in names})
        self.embedding = target.model.embed_tokens.weight.detach()
        cos, sin = target.model.rotary_emb(self.embedding, torch.arange(512)[None])
        self.cos_sin = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)

        said = torch.cat([answer["tokens"][answer["prompt_length"] :] for answer in answers])
        counts = said.bincount(minlength=config.vocab_size)
        self.vocab = counts.argsort(descending=True, stable=True)[:DRAFT_VOCAB].sort().values
        # Channels of the target's residual stream differ in size a hundredfold. Training sees them evened out, and
        # `save` folds the factors into fc.
        sample = torch.cat([answer["states"][answer["prompt_length"] :] for answer in answers[::10]]).float()
        self.scales = sample.square().mean(0).rsqrt()  # [4, hidden]
        self.norms["norm"].data /= self.scales[3]

    def head(self) -> Eagle3:
        tensors = {name: Dense(weight) for name, weight in self.linears.items()} | dict(self.norms.items())
        of_head = "fc", "hidden_norm", "norm"
        weights = Eagle3Weights(
            embed_tokens=VocabShard(Dense(self.embedding), 0, len(self.embedding)),
            lm_head=VocabShard(Dense(self.embedding[self.vocab]), 0, DRAFT_VOCAB),
            d2t=None,
            cos_sin=self.cos_sin,
            eps=self.config.rms_norm_eps,
            num_heads=self.config.num_attention_heads,
            states_width=3 * self.config.hidden_size,
            layers=[LayerWeights(**{name: x for name, x in tensors.items() if name not in of_head})],
            **{name: tensors[name] for name in of_head},
        )
        return Eagle3(weights, TrainingOperators())

    def forward(self, answers: list[Answer], steps: int) -> tuple[Tensor, list[float]]:
        """The loss, and for each step the share of positions whose drafts are all right so far.

        Every position starts a round at once. Step j of the round at p sees the first-step keys up to p, and its own
        j later ones, exactly as it will when serving.
        """
        states = pad_sequence([answer["states"] for answer in answers], batch_first=True).float()
        tokens = pad_sequence([answer["tokens"] for answer in answers], batch_first=True)
        batch, length = states.shape[:2]
        positions = torch.arange(length).expand(batch, -1)
        starts, ends = torch.tensor([[answer["prompt_length"], len(answer["states"])] for answer in answers]).T
        # Rounds start at the prompt's last position or later, so most of the prompt only has to supply keys.
        first = int(starts.min()) - 1
        causal = torch.arange(length) <= torch.arange(first, length)[:, None]

        head, lm_head = self.head(), self.embedding[self.vocab]
        aux = (states[:, :, :3] * self.scales[:3]).flatten(2)
        hidden = head.combine(aux + torch.randn_like(aux) * INPUT_NOISE if self.training else aux)
        (layer,), angles = head.layers, head.layers[0].qkv.rotary.angles
        x, residual = head.enter(tokens[:, 1:], hidden, positions)
        at, query_at = angles(positions), angles(positions[:, first:])
        query, keys, values, _ = layer.qkv.project(x, at, lambda rows: rows[:, first:], query_at)
        residual, positions = residual[:, first:], positions[:, first:]
        teacher = OneDnnLinear.product(states[:, :, 3], lm_head)

        loss, accuracies, drafted = torch.zeros(()), [], []
        right = torch.ones_like(positions, dtype=torch.bool)
        for step in range(steps):
            x, hidden = head.leave(*layer.after_attention(attend(query, keys, values, causal, drafted), residual))
            ahead = positions + step + 1  # the target's position that predicts the same token
            live = (positions >= starts[:, None] - 1) & (ahead < ends[:, None])
            where = live.nonzero()[:, 0], ahead[live]
            logits = OneDnnLinear.apply(x[live], lm_head)
            state_error = F.smooth_l1_loss(x[live] * self.scales[3], states[:, :, 3][where] * self.scales[3])
            token_error = F.cross_entropy(logits, (teacher[where] * SHARPNESS).softmax(-1))
            loss = loss + 0.7**step * (token_error + STATE_LOSS * state_error)
            right[live] &= logits.argmax(-1) == teacher[where].argmax(-1)
            accuracies.append(right[live].float().mean().item())
            if step + 1 < steps:
                x, residual = head.enter(tokens.gather(1, (ahead + 1).clamp(max=length)), hidden, ahead)
                query, *key_value, _ = layer.qkv.project(x, angles(ahead), every_row, angles(ahead))
                drafted.append(key_value)
        return loss, accuracies

    def save(self, folder: Path) -> None:
        """In the format of the original EAGLE-3 release, without the embedding: vLLM then shares the target's."""
        config, linears = self.config, self.linears
        kv_width = config.num_key_value_heads * config.head_dim
        q, k, v = linears["qkv_proj"].split([config.hidden_size, kv_width, kv_width])
        gate, up = linears["gate_up_proj"].chunk(2)
        layer = {
            "self_attn.q_proj": q, "self_attn.k_proj": k, "self_attn.v_proj": v, "self_attn.o_proj": linears["o_proj"],
            "mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": linears["down_proj"],
            **{name: weight for name, weight in self.norms.items() if name != "norm"},
        }  # fmt: skip
        weights = {f"midlayer.{name}": weight for name, weight in layer.items()}
        weights |= {"fc": linears["fc"] * self.scales[:3].flatten(), "norm": self.norms["norm"]}
        weights["lm_head"] = self.embedding[self.vocab]
        tensors = {f"{name}.weight": weight.detach().bfloat16() for name, weight in weights.items()}
        tensors["d2t"] = self.vocab - torch.arange(DRAFT_VOCAB)
        tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), self.vocab)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

        shared = """hidden_size num_attention_heads num_key_value_heads head_dim hidden_act rms_norm_eps vocab_size
            max_position_embeddings bos_token_id eos_token_id""".split()  # noqa: SIM905
        settings = {
            "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "dtype": "bfloat16",
            "num_hidden_layers": 1, "intermediate_size": MLP_WIDTH, "draft_vocab_size": DRAFT_VOCAB,
            "rope_theta": config.rope_parameters["rope_theta"], "tie_word_embeddings": False,
            **{name: getattr(config, name) for name in shared},
        }  # fmt: skip
        (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def attend(query: Tensor, keys: Tensor, values: Tensor, causal: Tensor, drafted: list[list[Tensor]]) -> Tensor:
    """All are [batch, length, heads, dim]. A drafted key and value are seen only by the query in their own column."""
    query = query.unflatten(2, (keys.shape[2], -1)) * query.shape[-1] ** -0.5
    scores = torch.einsum("bqhgd,bkhd->bqhgk", query, keys).masked_fill(~causal[:, None, None], -torch.inf)
    own = [(query * key[:, :, :, None]).sum(-1, keepdim=True) for key, _ in drafted]
    weights, *own = torch.cat([scores, *own], -1).softmax(-1).split([keys.shape[1]] + [1] * len(own), -1)
    out = torch.einsum("bqhgk,bkhd->bqhgd", weights, values)
    for weight, (_, value) in zip(own, drafted, strict=True):
        out = out + weight * value[:, :, :, None]
    return out.flatten(2, 3)


def batches(answers: list[Answer], rng: random.Random) -> list[list[Answer]]:
    """Answers of about one length together, so that little is padding."""
    ordered = sorted(answers, key=lambda answer: len(answer["tokens"]) + 8 * rng.random())
    groups = [ordered[start : start + ANSWERS_PER_BATCH] for start in range(0, len(ordered), ANSWERS_PER_BATCH)]
    return rng.sample(groups, len(groups))


@torch.no_grad()
def evaluate(student: Student, answers: list[Answer]) -> list[float]:
    student.eval()
    results = torch.tensor([student(batch, 3)[1] for batch in batches(answers, random.Random(0))])
    student.train()
    return [round(share, 3) for share in results.nanmean(0).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of shards, which also holds the checkpoint")
    parser.add_argument("head", type=Path, help="folder for the result")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    answers = [answer for path in sorted(args.data.glob("*.pt")) for answer in torch.load(path, mmap=True)]
    random.Random(0).shuffle(answers)
    held_out, answers = answers[:HELD_OUT], answers[HELD_OUT:]
    student = Student(AutoModelForCausalLM.from_pretrained(TARGET, revision=REVISION, dtype=torch.float32), answers)
    optimizer = torch.optim.AdamW(
        [{"params": student.linears.values()}, {"params": student.norms.values(), "weight_decay": 0}],
        betas=(0.9, 0.97),
        weight_decay=WEIGHT_DECAY,
        fused=True,
    )
    schedule = [batch for epoch in range(args.epochs) for batch in batches(answers, random.Random(epoch))]

    checkpoint, done = args.data / "training.checkpoint", 0
    if checkpoint.exists():
        done, student_state, optimizer_state = torch.load(checkpoint)
        student.load_state_dict(student_state)
        optimizer.load_state_dict(optimizer_state)
    for done, batch in enumerate(schedule[done:], done + 1):  # noqa: B020
        progress = done / len(schedule)
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(done / 50, 1, 0.02 + 1.6 * (1 - progress))
        loss, _ = student(batch, 3 if progress > UNROLL_FROM else 1)
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if done % 200 == 0 or done == len(schedule):
            print(f"{done}/{len(schedule)}: loss {loss.item():.2f}, held-out hits {evaluate(student, held_out)}")
            torch.save((done, student.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").rename(checkpoint)
            student.save(args.head)


if __name__ == "__main__":
    main()
