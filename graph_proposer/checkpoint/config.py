"""A checkpoint's settings, as vLLM will see them."""

import copy
from dataclasses import dataclass, field
from typing import Any

from graph_proposer.checkpoint.limits import MAX_NUMBER, PastLimit, check_counts
from graph_proposer.errors import cause

# vLLM takes these from the top of a speculators config, with these defaults, over whatever the layer's config says.
SPECULATORS_KEYS = {
    "draft_vocab_size": None, "norm_before_residual": True, "norm_before_fc": False, "fc_norm": False,
    "norm_output": False,
}  # fmt: skip
_ALSO_FROM_THE_TOP = "target_hidden_size", "eagle_aux_hidden_state_layer_ids", "quantization_config"
_WRAPPERS = "thinker_config", "text_config", "llm_config", "language_config"
# vLLM reads these with transformers' own classes, so what transformers refuses, vLLM refuses.
_STRICT_TYPES = "llama", "mistral", "qwen2", "qwen3"


@dataclass
class Config:
    name: str
    values: dict[str, Any]  # the language model's, with defaults filled in
    raw: dict[str, Any] = field(default_factory=dict)  # config.json as it was written

    @classmethod
    def parse(cls, name: str, raw: dict[str, Any]) -> "Config":
        check_counts(name, raw)
        if "speculators_model_type" in raw:
            return cls.resolved(name, _from_speculators(name, raw), raw)
        values = raw
        if raw.get("model_type") == "eagle" and isinstance(raw.get("model"), dict):  # as vLLM saves its own wrapper
            values = raw | raw["model"]
        return cls.resolved(name, _with_defaults(name, values), raw)

    @classmethod
    def resolved(cls, name: str, values: dict[str, Any], raw: dict[str, Any]) -> "Config":
        """From values that have their defaults. A multimodal wrapper gives way to its language model."""
        outer = values
        for wrapper in _WRAPPERS:
            if isinstance(values.get(wrapper), dict):
                values = values[wrapper]
        inherited = ("architectures", "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
        return cls(name, values | {key: outer[key] for key in inherited if outer.get(key) is not None}, raw)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def number(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"The config of {self.name!r} needs a positive whole number for {key!r}, not {value!r}.")
        if value > MAX_NUMBER:
            raise PastLimit(f"The config of {self.name!r} has {key!r} of {value}, and the limit is {MAX_NUMBER}.")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise ValueError(f"The config of {self.name!r} needs an object for {key!r}, not {value!r}.")
        return value

    def is_written(self, key: str) -> bool:
        """Whether the checkpoint's author gave the value, and not a default."""
        return self.raw.get(key) is not None if self.raw else self.get(key) is not None

    @property
    def architecture(self) -> str:
        names = self.get("architectures")
        if not names or not isinstance(names, list) or not isinstance(names[0], str):
            raise ValueError(f"The config of {self.name!r} needs a list of names for 'architectures', not {names!r}.")
        return names[0]

    @property
    def hidden_size(self) -> int:
        return self.number("hidden_size")

    @property
    def vocab_size(self) -> int:
        return self.number("vocab_size")

    @property
    def num_layers(self) -> int:
        kinds = self.get("layers_block_type") or self.get("hybrid_override_pattern")  # Nemotron-H lists its layers
        return self.number("num_hidden_layers", len(kinds) if isinstance(kinds, list | str) else None)

    @property
    def num_kv_heads(self) -> int:
        return self.number("num_key_value_heads", self.number("num_attention_heads"))

    @property
    def head_dim(self) -> int:
        return self.number("head_dim", self.hidden_size // self.number("num_attention_heads"))


def _from_speculators(name: str, raw: dict[str, Any]) -> dict[str, Any]:
    layer = Config(name, raw).section("transformer_layer_config")
    if (kind := raw["speculators_model_type"]) in ("dflash", "dspark"):
        keys = "draft_vocab_size", "target_hidden_size", "mask_token_id", "markov_rank", "quantization_config"
        return (layer | {key: raw[key] for key in keys if raw.get(key) is not None}) | {
            "architectures": ["DFlashDraftModel" if kind == "dflash" else "Qwen3DSparkModel"],
            "eagle_aux_hidden_state_layer_ids": raw.get("aux_hidden_state_layer_ids"),
            "sample_from_anchor": bool(raw.get("sample_from_anchor")),
        }
    if kind != "eagle3":
        return layer | {"architectures": raw.get("architectures") or [str(kind)]}
    architecture = f"Eagle3{str(layer.get('model_type', 'llama')).capitalize()}ForCausalLM"
    values = layer | {key: raw.get(key, default) for key, default in SPECULATORS_KEYS.items()}
    return values | {key: raw[key] for key in _ALSO_FROM_THE_TOP if raw.get(key)} | {"architectures": [architecture]}


def _with_defaults(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """Only classes that ship with transformers are used: a checkpoint's `auto_map` is never followed."""
    from transformers import CONFIG_MAPPING  # slow, and start-up has no need of it

    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return values
    try:
        config = CONFIG_MAPPING[model_type](**copy.deepcopy(values))
        return {alias: getattr(config, alias, None) for alias in config.attribute_map} | dict(config.to_dict())
    except Exception as error:  # its validators raise classes of their own
        if model_type in _STRICT_TYPES:
            raise ValueError(f"transformers refuses the config of {name!r}: {cause(error)}") from None
        return values
