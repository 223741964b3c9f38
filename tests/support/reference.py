"""EAGLE-3 as the paper has it: one request, the whole sequence again at each step, in float64.

It has no cache, no padding, no mask buffer and no code in common with the package.
"""

import torch
import torch.nn.functional as F


class Reference:
    def __init__(self, checkpoint):
        self.config, self.tensors = checkpoint.to("cpu", torch.float64)
        draft_ids = torch.arange(len(self.tensors["lm_head.weight"]))
        self.target_ids = draft_ids + self.tensors.get("d2t", 0)

    def scores(self, states, tokens, drafts, first_visible=0):
        """[len(drafts) + 1, vocab]: each step's logits in the target's vocabulary, given the drafts before it.

        `states` [n, width] are the target's, and `tokens` are the n + 1 of the text so far.
        """
        hidden, text = self._combine(states), [*tokens[1:], *drafts]
        scores = torch.full((len(drafts) + 1, self.config["vocab_size"]), -torch.inf, dtype=torch.float64)
        for step in scores:
            x = self._layer(hidden, text[: len(hidden)], first_visible)
            normed = self._norm("norm", x)
            step[self.target_ids] = self._linear("lm_head", normed)
            hidden = torch.cat([hidden, (normed if self.config.get("norm_output") else x)[None]])
        return scores

    def keys_values(self, states, tokens):
        """Each [n, kv_heads, dim]."""
        return self._qkv(self._combine(states), tokens[1:])[1:]

    def _combine(self, states):
        states = states.cpu().double()
        if self.config.get("norm_before_fc"):
            states = self._norm("input_norm", states)
        if self.config.get("fc_norm"):
            states = torch.cat([self._norm(f"fc_norm.{i}", part) for i, part in enumerate(states.chunk(3, -1))], -1)
        return self._linear("fc", states) if "fc.weight" in self.tensors else states

    def _qkv(self, hidden, tokens):
        embedded = self._norm("midlayer.input_layernorm", self.tensors["embed_tokens.weight"][tokens])
        x = torch.cat([embedded, self._norm("midlayer.hidden_norm", hidden)], -1)
        shape = len(x), -1, self.config["head_dim"]
        query, key, value = (self._linear(f"midlayer.self_attn.{name}_proj", x).view(shape) for name in "qkv")
        return self._rotate(query), self._rotate(key), value

    def _layer(self, hidden, tokens, first_visible):
        """The last position's output."""
        query, key, value = self._qkv(hidden, tokens)
        key, value = (x[first_visible:].repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
        weights = (torch.einsum("hd,nhd->hn", query[-1], key) / key.shape[-1] ** 0.5).softmax(-1)
        x = self._norm("midlayer.hidden_norm", hidden[-1]) if self.config.get("norm_before_residual") else hidden[-1]
        x = x + self._linear("midlayer.self_attn.o_proj", torch.einsum("hn,nhd->hd", weights, value).flatten())
        normed = self._norm("midlayer.post_attention_layernorm", x)
        gate, up = (self._linear(f"midlayer.mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self._linear("midlayer.mlp.down_proj", F.silu(gate) * up)

    def _rotate(self, x):
        half = x.shape[-1] // 2
        positions = torch.arange(len(x)).clamp(max=self.config["max_position_embeddings"] - 1)
        angles = positions[:, None, None] * self.config["rope_theta"] ** (-torch.arange(half).double() / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], -1)

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])

    def _linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))
