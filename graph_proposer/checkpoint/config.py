"""A checkpoint's settings, as vLLM will see them."""

import copy
from dataclasses import dataclass, field
from typing import Any

from graph_proposer.checkpoint.limits import MAX_NUMBER, PastLimit, check_counts
from graph_proposer.errors import cause

# vLLM takes these from the top of a config in the speculators format, and the layers' sizes from LAYER_SECTION.
_FROM_THE_TOP = "draft_vocab_size", "target_hidden_size", "quantization_config"
LAYER_SECTION = "transformer_layer_config"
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
        """Takes values that have their defaults. Of a multimodal model, it keeps the language model's."""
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

    def pick(self, *keys: str) -> dict[str, Any]:
        """Returns those of these settings that the config has."""
        return {key: self.values[key] for key in keys if self.values.get(key) is not None}

    def is_written(self, key: str) -> bool:
        """Whether the checkpoint's author gave the value, and not a default."""
        return self.raw.get(key) is not None if self.raw else self.get(key) is not None

    @property
    def speculators_type(self) -> str | None:
        """The type of a draft in the speculators format."""
        return str(self.raw["speculators_model_type"]) if "speculators_model_type" in self.raw else None

    @property
    def written_names(self) -> str:
        """What the config calls the draft. vLLM renames the architecture after the method, so `values` cannot say."""
        return f"{self.speculators_type} {self.raw.get('architectures')}"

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
    """Returns what all types of draft have in this format. The draft's family adds the rest."""
    written = Config(name, raw)
    architectures = raw.get("architectures") or [str(raw["speculators_model_type"])]
    return written.section(LAYER_SECTION) | written.pick(*_FROM_THE_TOP) | {"architectures": architectures}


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
