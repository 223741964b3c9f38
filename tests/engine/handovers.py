"""The flags and the checkpoints for which stock drafts in our place, each with its reason."""

from tests.engine import families, models
from tests.engine.sampling import PROBABILISTIC
from tests.support.heads import random_head

# The reason, the engine's flags, and those in --speculative-config.
FLAGS = [
    (None, {}, {}),
    (None, {"weight_transfer_config": {"backend": "ipc"}}, {}),
    ("watermarking", {"watermark_config": {"key": 1, "allow_target_only_watermarking": True}}, PROBABILISTIC),
    ("context parallelism", {"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, {}),
    ("pipeline parallelism", {"pipeline_parallel_size": 2}, {}),
    ("micro-batching", {"enable_dbo": True, "data_parallel_size": 2, "all2all_backend": "deepep_low_latency"}, {}),
    ("micro-batching", {"ubatch_size": 3, "data_parallel_size": 2, "all2all_backend": "deepep_low_latency"}, {}),
    ("LoRA", {"enable_lora": True}, {}),
]


def with_config(pair, **more):
    name = "draft" if pair.draft else "target"
    checkpoint = getattr(pair, name)
    return pair._replace(**{name: checkpoint._replace(config=checkpoint.config | more)})


def head(**settings):
    return families.Pair("eagle3", models.target(), random_head(**settings))


CHECKPOINTS = {
    "a sliding window below 2k + 2": lambda: head(sliding_window=7, layer_types=["sliding_attention"]),
    "a logit scale that is not positive": lambda: head(logit_scale=-1.0),
    "an activation other than SiLU": lambda: with_config(families.FAMILIES["draft model, Llama"](), hidden_act="relu"),
    "this kind of rotary embedding": lambda: with_config(
        families.FAMILIES["draft model, Llama"](),
        rope_scaling={"rope_type": "dynamic", "factor": 2.0},
        max_position_embeddings=48,
    ),
    "this draft architecture": lambda: families.draft_model("GraniteForCausalLM", "granite", head_dim=16),
}
