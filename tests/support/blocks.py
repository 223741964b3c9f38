"""Random DFlash and DSpark drafts, and what they should draft."""

import torch
import torch.nn.functional as F

from tests.support.heads import TINY, Checkpoint, RandomTensors

MASK, TARGET_LAYERS = 255, [0, 2]
BORROWED = "embed_tokens.weight", "lm_head.weight"
SHAPE = {name: x for name, x in TINY.items() if name not in ("architectures", "draft_vocab_size")}


def random_block(method, seed=0, *, own=(), dflash_config=None, **overrides):
    """In the trainer's own format. `own` names the layers that it does not borrow from its target."""
    ids = {"mask_token_id": MASK, "target_layer_ids": TARGET_LAYERS}
    config = SHAPE | {"model_type": "qwen3", "num_hidden_layers": 2, "hidden_act": "silu", "block_size": 4}
    if method == "dflash":
        config |= {"architectures": ["DFlashDraftModel"], "dflash_config": ids | (dflash_config or {})}
    else:
        config |= ids | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "sample_from_anchor": True}
    config |= overrides
    hidden, vocab, tensors = config["hidden_size"], config["vocab_size"], RandomTensors(config, seed)
    drafted = config.get("draft_vocab_size") or vocab
    if config.get("draft_vocab_size"):
        tensors.d2t()
    for name in own:
        tensors.linear(name, drafted if name == "lm_head" else vocab, hidden, 1 if name == "lm_head" else 8)
    tensors.linear("fc", hidden, len(TARGET_LAYERS) * hidden)
    tensors.norm("hidden_norm")
    tensors.norm("norm")
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        tensors.projections(layer, hidden)
        for name in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            tensors.norm(f"{layer}.{name}", config["head_dim"] if "self_attn" in name else hidden)
    if method == "dspark":
        tensors.linear("markov_head.markov_w1", vocab, config["markov_rank"], config["markov_rank"] ** 0.5)
        tensors.linear("markov_head.markov_w2", drafted, config["markov_rank"])
    return Checkpoint(config, dict(tensors))


def in_speculators_format(checkpoint, **top):
    config = checkpoint.config | checkpoint.config.get("dflash_config", {})
    method = "dspark" if "markov_rank" in config else "dflash"
    outer = {"mask_token_id", "draft_vocab_size", "markov_rank", "block_size", "sample_from_anchor"} & config.keys()
    dropped = {*outer, "architectures", "dflash_config", "target_layer_ids", "causal"}
    written = {name: config[name] for name in outer} | {
        "architectures": ["DSparkSpeculator" if method == "dspark" else "DFlashSpeculator"],
        "speculators_model_type": method,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 3}], "verifier": {"name_or_path": "none"}},
        "transformer_layer_config": {name: x for name, x in config.items() if name not in dropped},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in config["target_layer_ids"]],
        "sliding_window_non_causal": not config.get("causal"),
    }
    return Checkpoint(written | top, checkpoint.tensors)


class BlockReference:
    """DFlash and DSpark as their papers have them: one request, the whole text at once, in float64.

    It has no cache, no padding and no code in common with the package. It takes a checkpoint in the trainer's format.
    """

    def __init__(self, checkpoint, target, k, mask_embedding=None):
        self.config, own = checkpoint.to("cpu", torch.float64)
        self.config = self.config | self.config.get("dflash_config", {})
        borrowed = {name.removeprefix("model."): x for name, x in target.tensors.items()} if target else {}
        self.tensors, self.k = {name: x.double() for name, x in borrowed.items() if name in BORROWED} | own, k
        self.embedding = self.tensors["embed_tokens.weight"].clone()
        if mask_embedding is not None:
            self.embedding[self.config["mask_token_id"]] = mask_embedding
        self.target_ids = torch.arange(len(self.tensors["lm_head.weight"])) + self.tensors.get("d2t", 0)

    def scores(self, states, tokens, drafts, first_visible=0):
        """[len(drafts) + 1, vocab]: each draft's logits in the target's vocabulary, given the drafts before it.

        `states` [n, width] are the target's, and `tokens` are the n + 1 of the text so far.
        """
        masks = self.k - 1 if self.config.get("sample_from_anchor") else self.k
        x = self.embedding[[tokens[-1], *[self.config["mask_token_id"]] * masks]]
        context = self._context(states)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"layers.{index}"
            x = x + self._attention(index, context, self._norm(f"{layer}.input_layernorm", x), first_visible)
            normed = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            x = x + self._linear(f"{layer}.mlp.down_proj", F.silu(gate) * up)
        logits = self._linear("lm_head", self._norm("norm", x[-self.k :]))[: len(drafts) + 1]
        if "markov_rank" in self.config:
            previous = self.tensors["markov_head.markov_w1.weight"][[tokens[-1], *drafts]]
            logits = logits + self._linear("markov_head.markov_w2", previous)
        scores = torch.full((len(logits), self.config["vocab_size"]), -torch.inf, dtype=torch.float64)
        scores[:, self.target_ids] = logits
        return scores

    def keys_values(self, states, tokens):
        """Each [n, layers * kv_heads, dim]."""
        layers = [self._qkv(index, self._context(states))[1:] for index in range(self.config["num_hidden_layers"])]
        return [torch.cat(side, 1) for side in zip(*layers, strict=True)]

    def _context(self, states):
        return self._norm("hidden_norm", self._linear("fc", states.cpu().double()))

    def _qkv(self, index, rows):
        name, dim = f"layers.{index}.self_attn", self.config["head_dim"]
        query, key, value = (self._linear(f"{name}.{part}_proj", rows).view(len(rows), -1, dim) for part in "qkv")
        query, key = self._rotate(self._norm(f"{name}.q_norm", query)), self._rotate(self._norm(f"{name}.k_norm", key))
        return query, key, value * self.config.get("attention_value_scale", 1)

    def _attention(self, index, context, block, first_visible):
        rows = torch.cat([context, block])
        query, key, value = self._qkv(index, rows)
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = torch.einsum("qhd,nhd->hqn", query[len(context) :], key) / key.shape[-1] ** 0.5
        scores[..., :first_visible] = -torch.inf
        is_sliding = "layer_types" in self.config and self.config["layer_types"][index] == "sliding_attention"
        distance = torch.arange(len(context), len(rows))[:, None] - torch.arange(len(rows))
        if self.config.get("causal", is_sliding):
            scores[:, distance < 0] = -torch.inf
        if is_sliding:
            scores[:, distance.abs() >= self.config["sliding_window"]] = -torch.inf
        attended = torch.einsum("hqn,nhd->qhd", scores.softmax(-1), value)
        return self._linear(f"layers.{index}.self_attn.o_proj", attended.flatten(1))

    def _rotate(self, x):
        half = x.shape[-1] // 2
        positions = torch.arange(len(x)).clamp(max=self.config["max_position_embeddings"] - 1)
        turn = torch.exp(
            1j * positions[:, None, None] * self.config["rope_theta"] ** (-torch.arange(half).double() / half)
        )
        if not self.config.get("is_neox_style", True):
            return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2)
        turned = torch.complex(x[..., :half], x[..., half:]) * turn
        return torch.cat([turned.real, turned.imag], -1)

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))
