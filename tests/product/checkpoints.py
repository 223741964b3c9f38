"""Sound and faulty checkpoints, as `graph-proposer check` may be given them."""

import json

import torch
from safetensors.torch import save_file

from tests.engine import models
from tests.support.blocks import in_speculators_format, random_block
from tests.support.heads import EVERY_VARIANT, TINY, Checkpoint, random_head

AUX = "eagle_aux_hidden_state_layer_ids"
TARGET, HEAD = models.target(), random_head()
D2T = HEAD.tensors["d2t"]
KEPT = D2T + torch.arange(150)
T2D = torch.zeros(256, dtype=torch.bool).index_fill(0, KEPT, True)


def only_problem(report):
    """Its outcome, code and text. "refused" is a fault that stops start-up too."""
    (problem,) = report["problems"]
    outcome = "refused" if problem["stops_start_up"] else problem["severity"]
    return outcome, problem["code"], f"{problem['message']} {problem['cure']}"


def changed(checkpoint, tensors=(), without=(), **config):
    kept = {name: x for name, x in checkpoint.tensors.items() if not any(part in name for part in without)}
    values = {key: value for key, value in (checkpoint.config | config).items() if value is not None}
    return Checkpoint(values, kept | dict(tensors))


def renamed(checkpoint, old, new):
    return checkpoint._replace(tensors={name.replace(old, new, 1): x for name, x in checkpoint.tensors.items()})


def ones(shapes):
    return {f"{name}.weight": torch.ones(shape) for name, shape in shapes.items()}


def layer(prefix, without=()):
    """One of the target's layers, under another name."""
    tensors = changed(TARGET, without=without).tensors
    return {name.replace("model.layers.0.", prefix): x.clone() for name, x in tensors.items() if ".layers.0." in name}


def speculators(layer_config=TINY | {"hidden_act": "silu"}, **top):
    config = {"speculators_model_type": "eagle3", "speculators_config": {}, "draft_vocab_size": 150}
    inner = {key: value for key, value in layer_config.items() if key not in ("architectures", "draft_vocab_size")}
    return renamed(HEAD, "midlayer", "layers.0")._replace(config=config | {"transformer_layer_config": inner} | top)


def qkv_biases(prefix):
    widths = {"q": 128, "k": 64, "v": 64}
    return {f"{prefix}.self_attn.{name}_proj.bias": torch.linspace(-1, 1, width) for name, width in widths.items()}


QK_NORMS = ones({"midlayer.self_attn.q_norm": 32, "midlayer.self_attn.k_norm": 32})
PLAIN = "q_norm", "k_norm"
EAGLE1 = changed(
    Checkpoint(TINY, layer("layers.0.", (*PLAIN, "input_layernorm")) | ones({"fc": (64, 128)})),
    architectures=["LlamaForCausalLM"],
    draft_vocab_size=None,
)
GLM = changed(
    TARGET,
    layer("model.layers.8.", ["mlp"])
    | ones({f"model.layers.8.{name}": 64 for name in ("enorm", "hnorm", "shared_head.norm")})
    | ones({"model.layers.8.eh_proj": (64, 128), "model.layers.8.mlp.gate": (2, 64)})
    | {"model.layers.8.mlp.gate.e_score_correction_bias": torch.ones(2)}
    | ones({
        f"model.layers.8.mlp.{expert}.{name}_proj": (64, 16) if name == "down" else (16, 64)
        for expert in ("experts.0", "experts.1", "shared_experts") for name in ("gate", "up", "down")
    }),
    architectures=["Glm4MoeForCausalLM"], model_type="glm4_moe", num_nextn_predict_layers=1, use_qk_norm=True,
    n_routed_experts=2, num_experts_per_tok=1, n_shared_experts=1, moe_intermediate_size=16,
)  # fmt: skip
BIASED_MTP = changed(GLM, {"model.layers.8.eh_proj.bias": torch.ones(64)})
QWEN3_5 = Checkpoint(
    {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": TARGET.config | {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1},
    },
    layer("mtp.layers.0.")
    | ones({"mtp.layers.0.self_attn.q_proj": (256, 64), "mtp.fc": (64, 128)})
    | ones({f"mtp.{name}": 64 for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}),
)
DFLASH, DSPARK = random_block("dflash"), random_block("dspark")
REDUCED = {"draft_vocab_size": 150, "own": ("lm_head",)}
UNSAID = changed(DSPARK, sample_from_anchor=None)
DFLASH2_WITHOUT_SIZES = [
    changed(DFLASH, architectures=["DFlash2DraftModel"]),
    in_speculators_format(DFLASH, speculators_model_type="dflash2"),
]


def with_dflash_config(**values):
    return changed(DFLASH, dflash_config=DFLASH.config["dflash_config"] | values)


SOUND = {
    "plain": ("eagle3", changed(HEAD, {"t2d": T2D})),
    "every variant": ("eagle3", random_head(**EVERY_VARIANT)),
    "borrows both": ("eagle3", models.without_shared(models.perfect_head())),
    "speculators": ("eagle3", speculators(norm_before_residual=True)),
    "qwen3": ("eagle3", changed(HEAD, QK_NORMS, architectures=["Qwen3ForCausalLM"], model_type="qwen3")),
    "two layers": ("eagle3", changed(HEAD, layer("layers.1.", PLAIN), num_hidden_layers=2)),
    "a window that no text fills": ("eagle3", changed(HEAD, sliding_window=96)),
    "no aux": ("eagle3", random_head(eagle_config={"use_aux_hidden_state": False})),
    "nested outputs": ("eagle3", changed(HEAD, eagle_config={AUX: [1, 3, 4], "use_last_layernorm": True})),
    "two aux": ("eagle3", changed(HEAD, ones({"fc": (64, 128)}), num_aux_hidden_states=2, **{AUX: [0, 8]})),
    "narrower": ("eagle3", changed(random_head(hidden_size=32), ones({"fc": (32, 192)}), target_hidden_size=64)),
    "fused": ("eagle3", changed(HEAD, ones({"midlayer.mlp.gate_up_proj": (192, 64)}), ["gate_proj", "up_proj"])),
    "zero bias": ("eagle3", changed(HEAD, {"fc.bias": torch.zeros(64)})),
    "packed": ("eagle3", changed(
        HEAD,
        {"fc.qweight": torch.ones(24, 64).int(), "fc.qzeros": torch.ones(1, 8).int(), "fc.scales": torch.ones(1, 64)}
        | {"midlayer.mlp.up_proj.weight": torch.ones(96, 32).byte()}
        | {"midlayer.mlp.up_proj.weight_scale": torch.ones(1)},
        ["fc.weight"], quantization_config={"quant_method": "gptq"},
    )),
    "eagle-1": ("eagle", EAGLE1),
    "eagle-1 with a bias": ("eagle", changed(EAGLE1, {"fc.bias": torch.ones(64)})),
    "DFlash as DSpark of rank 0": ("dspark", changed(DSPARK, without=["markov"], markov_rank=0)),
    "a block draft with few positions": ("dflash", changed(DFLASH, max_position_embeddings=48)),
    "draft model": ("draft_model", TARGET),
    "tied draft model": ("draft_model", changed(TARGET, without=["lm_head"], tie_word_embeddings=True)),
}  # fmt: skip

NO_AUX = {"use_aux_hidden_state": False}
LAYER = TINY | {"hidden_act": "silu"}
# What start-up must set in each head's config.
OVERRIDDEN = [
    ({"norm_output": True}, changed(HEAD, eagle_config={"norm_output": True})),
    ({"norm_before_residual": False}, speculators(LAYER | {"norm_before_residual": False})),
    ({"eagle_config": NO_AUX}, changed(HEAD, without=["fc."], **NO_AUX)),
    ({"norm_before_fc": True}, changed(HEAD, ones({"input_norm": 192}))),
    ({"fc_norm": True}, changed(random_head(fc_norm=True), fc_norm=None)),
    ({"mlp_bias": True}, changed(random_head(mlp_bias=True), mlp_bias=False)),
    ({"attention_bias": True}, changed(random_head(attention_bias=True), attention_bias=None)),
    ({"qkv_bias": True}, changed(EAGLE1, qkv_biases("layers.0"))),
    ({"bias": False}, changed(EAGLE1, {"fc.bias": torch.ones(64)}, bias=True)),
    ({"layer_types": ["sliding_attention"]}, changed(HEAD, sliding_window=16, use_sliding_window=True)),
    ({"markov_rank": 8}, changed(DSPARK, markov_rank=None, dflash_config={"markov_rank": 8})),
    ({"sample_from_anchor": False}, changed(UNSAID, dflash_config={"sample_from_anchor": False})),
]

GATED_MARKOV_HEAD = ones({"markov_head.gate_proj": (8, 72)}) | {"markov_head.gate_proj.bias": torch.ones(8)}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
PROBLEMS = [
    ("refused", "missing_d2t", "150 of the target's 256", changed(HEAD, without=["d2t"])),
    ("refused", "bad_d2t", "such as to 256", changed(HEAD, {"d2t": torch.full([150], 107)})),
    ("refused", "bad_d2t", "such as to -1", changed(HEAD, {"d2t": torch.full([150], -1)})),
    ("refused", "bad_d2t", "Subtract arange", changed(HEAD, {"d2t": KEPT, "t2d": T2D})),
    ("refused", "bad_d2t", "bfloat16", changed(HEAD, {"d2t": D2T.bfloat16()})),
    ("refused", "wrong_shape", "'d2t' is [149]", changed(HEAD, {"d2t": D2T[:-1]})),
    ("refused", "left_over_tensors", "whole vocabulary", changed(models.perfect_head(), {"d2t": torch.zeros(256)})),
    ("refused", "wrong_vocabulary", "512", random_head(vocab_size=512, draft_vocab_size=512)),
    (
        "refused",
        "wrong_vocabulary",
        '"vocab_size" to 256',
        changed(SOUND["borrows both"][1], vocab_size=258, draft_vocab_size=256),
    ),
    ("refused", "cannot_share", "own lm_head", changed(HEAD, without=["lm_head"])),
    ("refused", "cannot_share", "own embed_tokens", changed(SOUND["narrower"][1], without=["embed_tokens"])),
    ("refused", "wrong_width", "hidden size 128, but", random_head(hidden_size=128)),
    ("refused", "aux_layers", "[9] do not exist", changed(HEAD, **{AUX: [2, 4, 9]})),
    ("refused", "aux_layers", "[9] do not exist", changed(HEAD, target_layer_ids=[1, 3, 8])),
    ("refused", "aux_layers", '"num_aux_hidden_states" to 2', changed(HEAD, **{AUX: [2, 4]})),
    ("refused", "aux_layers", "give 2 states", changed(HEAD, **{AUX: [2, 2, 4]})),
    ("refused", "unsupported", "'peagle'", speculators(speculators_model_type="peagle")),
    ("refused", "missing_setting", "hidden_act", speculators(TINY, norm_before_residual=True)),
    ("refused", "unreadable", "'architectures'", changed(HEAD, architectures=None)),
    ("refused", "aux_layers", "layer numbers", changed(HEAD, **{AUX: "2,4,5"})),
    ("refused", "unreadable", "hidden_size", changed(HEAD, hidden_size="64")),
    ("refused", "unreadable", "limit is 4096", changed(TARGET, num_hidden_layers=10**9)),
    ("refused", "unreadable", "limit is 4096", changed(HEAD, fc_norm=True, num_aux_hidden_states=10**9)),
    ("refused", "unreadable", "limit is 100000", changed(HEAD, num_labels=10**9)),
    ("refused", "unreadable", "limit is 2147483647", changed(HEAD, max_position_embeddings=10**400)),
    ("refused", "ignored_tensors", "parallel", changed(HEAD, {"mask_hidden": torch.ones(192)})),
    ("refused", "ignored_setting", "to [2, 3, 7]", changed(HEAD, eagle_config={AUX: [1, 2, 6]})),
    ("refused", "ignored_setting", "use_last_layernorm", changed(HEAD, eagle_config={"use_last_layernorm": False})),
    ("refused", "ignored_setting", "one value", changed(HEAD, eagle_config={"norm_output": True}, norm_output=False)),
    ("refused", "ignored_setting", "remove any fc", changed(HEAD, use_aux_hidden_state=False)),
    ("refused", "ignored_setting", "listed there", changed(HEAD, sliding_window=16)),
    ("refused", "ambiguous_setting", "norm_before_residual", speculators()),
    ("refused", "aux_order", "ascending", changed(HEAD, **{AUX: [5, 4, 2]})),
    ("fault", "bad_d2t", "different tokens", changed(HEAD, {"d2t": 0 * D2T, "t2d": T2D})),
    ("refused", "unknown_architecture", "'EagleQwen2ForCausalLM'", changed(EAGLE1, architectures=["Qwen2ForCausalLM"])),
    ("warning", "padded_vocabulary", "harmless", random_head(vocab_size=258, draft_vocab_size=258)),
    ("warning", "odd_d2t", "all zeros", changed(HEAD, {"d2t": 0 * D2T})),
    ("warning", "default_rope", "10000", changed(HEAD, rope_theta=None)),
    ("warning", "few_positions", "--max-model-len 48", changed(TARGET, max_position_embeddings=48)),
    ("warning", "not_inspected", "OtherForCausalLM", changed(TARGET, architectures=["OtherForCausalLM"])),
    ("refused", "ambiguous_setting", "partial_rotary_factor", changed(HEAD, partial_rotary_factor=0.5)),
    ("refused", "unlisted_layers", '"quantization_config"', changed(HEAD, quantization_config=FP8)),
    # Block drafts.
    ("refused", "missing_setting", '"markov_rank" to 8', changed(DSPARK, markov_rank=None)),
    ("refused", "left_over_tensors", '"markov_head_type"', changed(DSPARK, GATED_MARKOV_HEAD)),
    ("refused", "ambiguous_setting", "partial_rotary_factor", changed(DFLASH, partial_rotary_factor=0.25)),
    ("refused", "unlisted_layers", '"quantization_config"', changed(DSPARK, quantization_config=FP8)),
    ("refused", "unsupported", "only silu", changed(DFLASH, hidden_act="gelu_pytorch_tanh")),
    ("warning", "ambiguous_setting", "every row drafts", UNSAID),
    ("warning", "ambiguous_setting", "to true", in_speculators_format(DSPARK, sample_from_anchor=None)),
    ("refused", "aux_order", "[3, 1]", with_dflash_config(target_layer_ids=[2, 0])),
    ("refused", "aux_layers", "[9] do not exist", with_dflash_config(target_layer_ids=[0, 8])),
    ("refused", "aux_layers", "repeat", with_dflash_config(target_layer_ids=[2, 2])),
    ("refused", "aux_layers", "does not say", with_dflash_config(target_layer_ids=None)),
    ("refused", "missing_setting", "mask_token_id is 256", with_dflash_config(mask_token_id=256)),
    ("refused", "missing_d2t", "150", changed(random_block("dflash", **REDUCED), without=["d2t"])),
    ("refused", "cannot_share", "own lm_head", random_block("dflash", draft_vocab_size=150)),
    ("refused", "wrong_width", "hidden size 128", random_block("dflash", hidden_size=128)),
    ("refused", "ambiguous_setting", "dspark_bonus_anchor", changed(DSPARK, dspark_bonus_anchor=True)),
    (
        "refused",
        "ambiguous_setting",
        "in dflash_config disagree",
        changed(with_dflash_config(sample_from_anchor=True), sample_from_anchor=False),
    ),
]

# Only vLLM's own module and loader show these.
MISFITS = [
    ("refused", "missing_tensors", "up_proj", changed(HEAD, without=["up_proj"])),
    ("refused", "missing_tensors", ".layers.1.", changed(HEAD, num_hidden_layers=2)),
    ("refused", "missing_tensors", '"bias"', changed(EAGLE1, bias=True)),
    ("refused", "missing_tensors", "'lm_head.weight'", changed(TARGET, without=["lm_head"])),
    ("refused", "left_over_tensors", "Qwen3", changed(HEAD, QK_NORMS)),
    ("refused", "left_over_tensors", '"fc_norm"', changed(random_head(fc_norm=True), fc_norm=False)),
    ("refused", "wrong_shape", "head_dim", changed(HEAD, head_dim=None)),
    ("refused", "ignored_tensors", "No setting gives", changed(HEAD, {"fc.bias": torch.ones(64)})),
    ("refused", "ignored_tensors", "add zeros for", changed(HEAD, qkv_biases("midlayer"))),
    ("refused", "ignored_tensors", '"norm_before_fc"', changed(HEAD, ones({"input_norm": 192}), norm_before_fc=False)),
    ("refused", "ignored_tensors", "'fc.weight'", changed(HEAD, eagle_config={"use_aux_hidden_state": False})),
    ("refused", "wrong_shape", "'fc.weight' is", with_dflash_config(target_layer_ids=[0, 2, 4])),
    ("refused", "missing_tensors", "markov_w2", changed(DSPARK, without=["markov_w2"])),
    ("refused", "wrong_shape", '"intermediate_size" to 96', changed(HEAD, intermediate_size=48)),
    ("refused", "wrong_shape", '"markov_rank" to 8', changed(DSPARK, markov_rank=4)),
    ("refused", "left_over_tensors", "'lm_head.weight'", changed(EAGLE1, ones({"lm_head": (256, 64)}))),
    ("refused", "ignored_tensors", "No setting", changed(DSPARK, {"fc.bias": torch.ones(64)})),
]
# Trainers' own names for classes that vLLM has under another.
FIVE_STATES = changed(SOUND["qwen3"][1], ones({"fc": (64, 320)}), target_layer_ids=[0, 1, 2, 4, 6])
MISNAMED = [
    changed(FIVE_STATES, architectures=["Qwen3Eagle3Model"]),
    changed(HEAD, architectures=["MyDrafter"]),
    changed(DFLASH, architectures=["MyDrafter"]),
    changed(DSPARK, architectures=["MyDrafter"]),
    changed(DSPARK, architectures=["DFlashDraftModel"]),
]


def save_shards(checkpoint, folder, is_first):
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    index = {name: f"model-{2 - is_first(name)}.safetensors" for name in checkpoint.tensors}
    for file in set(index.values()):
        save_file({name: x for name, x in checkpoint.tensors.items() if index[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
