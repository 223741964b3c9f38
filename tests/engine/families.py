"""A tiny target and draft of every family, as their publishers name the tensors.

Each target's next token is a fixed permutation of its last. Each draft passes the token's embedding through to the
target's output layer, with enough noise from its own layers that the context decides how many drafts are right.
"""

from functools import partial
from typing import NamedTuple

import torch

from tests.engine import models
from tests.engine.models import HIDDEN
from tests.support.heads import TINY, Checkpoint

SHAPE = {name: value for name, value in TINY.items() if name != "draft_vocab_size"}
HEAD_DIM, MLP, EXPERTS, EXPERT_MLP = TINY["head_dim"], TINY["intermediate_size"], 4, 32


class Pair(NamedTuple):
    method: str  # stock's name
    target: Checkpoint
    draft: Checkpoint | None  # None if it is inside the target

    def save(self, folder):
        """The folders of the target and the draft."""
        return models.save(self.target, folder / "target"), self.draft and models.save(self.draft, folder / "draft")


class Tensors(dict):
    def __init__(self, head_dim=HEAD_DIM, norm_centre=1.0):
        self._random = partial(torch.randn, generator=torch.Generator().manual_seed(2))
        self._head_dim, self._norm_centre = head_dim, norm_centre

    def linear(self, name, rows, columns, gain=1.0, bias=False):
        self[f"{name}.weight"] = self._random(rows, columns) * gain / columns**0.5
        if bias:
            self[f"{name}.bias"] = self._random(rows) / 3

    def norm(self, *names, width=HIDDEN):
        for name in names:
            self[f"{name}.weight"] = self._norm_centre + self._random(width) / 8

    def join(self, name, hidden_first=False):
        """The projection of [embedding, state]: the first as it is, and some of the second."""
        halves = [torch.eye(HIDDEN), self._random(HIDDEN, HIDDEN) * 0.3 / HIDDEN**0.5]
        self[f"{name}.weight"] = torch.cat(halves[::-1] if hidden_first else halves, 1)

    def mlp(self, prefix, width, gain):
        for name in ("gate", "up"):
            self.linear(f"{prefix}.{name}_proj", width, HIDDEN)
        self.linear(f"{prefix}.down_proj", HIDDEN, width, gain)

    def layer(self, prefix, gain, *, bias=False, qk_norm=False, gated=False, shared_expert=None):
        dim = self._head_dim
        for name, heads in (("q", 8 if gated else 4), ("k", 2), ("v", 2)):
            self.linear(f"{prefix}.self_attn.{name}_proj", heads * dim, HIDDEN, 1.3, bias)
        self.linear(f"{prefix}.self_attn.o_proj", HIDDEN, 4 * dim, gain)
        self.norm(f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm")
        if qk_norm:
            self.norm(f"{prefix}.self_attn.q_norm", f"{prefix}.self_attn.k_norm", width=dim)
        if shared_expert is None:
            return self.mlp(f"{prefix}.mlp", MLP, gain)
        self.linear(f"{prefix}.mlp.gate", EXPERTS, HIDDEN)
        for expert in (shared_expert, *(f"experts.{index}" for index in range(EXPERTS))):
            self.mlp(f"{prefix}.mlp.{expert}", EXPERT_MLP, gain * 0.8)

    def language_model(self, layers, gain, **variant):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            self[name] = models.target().tensors[name]
        self.norm("model.norm")
        for index in range(layers):
            self.layer(f"model.layers.{index}", gain, **variant)
        return self


def _config(architecture, model_type, layers, **more):
    return SHAPE | {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": layers} | more


def eagle3(architecture="LlamaForCausalLMEagle3", model_type="llama", layers=2, **settings):
    config, first = models.partial_head()
    tensors = Tensors()
    for index in range(1, layers):
        tensors.layer(f"layers.{index}", 2.6, qk_norm=model_type == "qwen3")
    if model_type == "qwen3":
        tensors.norm("layers.0.self_attn.q_norm", "layers.0.self_attn.k_norm", width=HEAD_DIM)
    tensors |= {name.replace("midlayer", "layers.0"): tensor for name, tensor in first.items()}
    tensors["layers.0.mlp.down_proj.weight"] = first["midlayer.mlp.down_proj.weight"] * 1.6
    config = config | _config(architecture, model_type, layers, **settings)
    return Pair("eagle3", models.target(), Checkpoint(config, dict(tensors)))


def eagle(layers=1):
    tensors = Tensors()
    tensors.join("fc")
    for index in range(layers):
        tensors.layer(f"layers.{index}", 2.5 / layers)
    del tensors["layers.0.input_layernorm.weight"]
    return Pair("eagle", models.target(), Checkpoint(_config("LlamaForCausalLM", "llama", layers), dict(tensors)))


def draft_model(architecture, model_type, head_dim=HEAD_DIM, **variant):
    tensors = Tensors(head_dim).language_model(3, 1.5, **variant)
    config = _config(architecture, model_type, 3, head_dim=head_dim)
    return Pair("draft_model", models.target(), Checkpoint(config, dict(tensors)))


def glm4_moe():
    variant, module = {"bias": True, "qk_norm": True, "shared_expert": "shared_experts"}, "model.layers.2"
    tensors = Tensors().language_model(2, 0.2, **variant)
    tensors.layer(module, 2.3, **variant)
    for index in range(3):
        tensors[f"model.layers.{index}.mlp.gate.e_score_correction_bias"] = torch.linspace(-0.1, 0.1, EXPERTS)
    tensors.norm(*(f"{module}.{name}" for name in ("enorm", "hnorm", "shared_head.norm")))
    tensors.join(f"{module}.eh_proj")
    tensors[f"{module}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{module}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    config = _config("Glm4MoeForCausalLM", "glm4_moe", 2, num_nextn_predict_layers=1, first_k_dense_replace=0)
    config |= {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_MLP}
    config |= {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
    return Pair("mtp", Checkpoint(config, dict(tensors)), None)


def qwen3_5(experts=False, modules=1):
    """Its target has full attention in every layer, because the host platform has no linear attention."""
    variant = {"qk_norm": True, "gated": True, "shared_expert": "shared_expert" if experts else None}
    tensors = Tensors(norm_centre=0.0).language_model(2, 0.2, **variant)
    for index in range(modules):
        tensors.layer(f"mtp.layers.{index}", 4.0, **variant)
    tensors.norm("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    tensors.join("mtp.fc")
    names = ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text") if experts else ("Qwen3_5ForCausalLM", "qwen3_5_text")
    config = _config(*names, 2, mtp_num_hidden_layers=modules, layer_types=["full_attention"] * 2)
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta"), "partial_rotary_factor": 0.5}
    config["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    if experts:
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2}
        config |= {"moe_intermediate_size": EXPERT_MLP, "shared_expert_intermediate_size": EXPERT_MLP}
        for layer in ("model.layers.0", "model.layers.1", "mtp.layers.0"):
            tensors.linear(f"{layer}.mlp.shared_expert_gate", 1, HIDDEN)
    return Pair("mtp", Checkpoint(config, dict(tensors)), None)


def mimo(modules=1):
    tensors = Tensors().language_model(2, 0.2, bias=True)
    for module in (f"model.mtp_layers.{index}" for index in range(modules)):
        tensors.layer(module, 2.3, bias=True)
        tensors.norm(*(f"{module}.{name}_layernorm" for name in ("token", "hidden", "final")))
        tensors.join(f"{module}.input_proj", hidden_first=True)
    config = _config("MiMoForCausalLM", "qwen2", 2, num_nextn_predict_layers=modules)
    return Pair("mtp", Checkpoint(config, dict(tensors)), None)


def ernie():
    tensors = Tensors().language_model(2, 0.2)
    tensors.layer("model.mtp_block.0", 2.0)
    tensors.norm("model.mtp_emb_norm.0", "model.mtp_hidden_norm.0")
    tensors.join("model.mtp_linear_proj.0")
    config = _config("Ernie4_5_MoeForCausalLM", "ernie4_5_moe", 2, num_nextn_predict_layers=1, moe_layer_start_index=9)
    return Pair("mtp", Checkpoint(config, dict(tensors)), None)


FAMILIES = {
    "EAGLE-3, two layers": eagle3,
    "EAGLE-3, Qwen3": partial(eagle3, "Eagle3Qwen3ForCausalLM", "qwen3", layers=1),
    "EAGLE-3, sliding window": partial(eagle3, sliding_window=9, layer_types=["sliding_attention"] * 2),
    "EAGLE": eagle,
    "MTP, GLM-4 MoE": glm4_moe,
    "MTP, Qwen3.5": qwen3_5,
    "MTP, Qwen3.5 MoE": partial(qwen3_5, experts=True),
    "MTP, MiMo": mimo,
    "MTP, ERNIE": ernie,
    "draft model, Llama": partial(draft_model, "LlamaForCausalLM", "llama"),
    "draft model, Qwen2": partial(draft_model, "Qwen2ForCausalLM", "qwen2", head_dim=16, bias=True),
    "draft model, Qwen3": partial(draft_model, "Qwen3ForCausalLM", "qwen3", qk_norm=True),
}


def qwen3_next():
    """Its head has the tensors of Qwen3.5's."""
    pair = qwen3_5(experts=True)
    config = pair.target.config | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"}
    config["rope_parameters"] = {name: x for name, x in config["rope_parameters"].items() if "mrope" not in name}
    return pair._replace(target=pair.target._replace(config=config))
