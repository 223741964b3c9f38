"""A head and its target: the checks and facts that all families have in common."""

from dataclasses import dataclass, field
from typing import Any

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.report import Report, size
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.weights import UNQUANTIZED, Stored

_STRETCHABLE_ROPE = "default", "linear", "llama3", "ntk", "proportional"


@dataclass
class Pair:
    report: Report
    target: Config
    head: Config
    head_files: Source | None  # without them only the configs are compared
    tokenizer_files: Source | None = None  # the target's
    tensors: dict[str, Stored] = field(default_factory=dict)
    is_read: bool = False  # whether `tensors` are all that the head has
    quantized: bool = False
    is_quantized_for_ascend: bool = False
    k: int | None = None  # the server's, where there is one
    hf_overrides: object = None  # the server's. vLLM applies their RoPE settings to the draft too
    has_a_class: bool = False  # whether vLLM has found one for the head, which only start-up can know
    is_known: bool = True  # whether we know how vLLM loads this architecture

    def unknown_architecture(self, name: str) -> None:
        self.is_known = False
        self.report.warn(
            "not_inspected",
            f"The tensors of {name!r} are not known to this check, so their names and shapes were not compared.",
            "Watch the acceptance rate when you first serve it.",
        )

    def override(self, code: str, evidence: str, key: str, value: Any) -> None:
        """Also sets it in `head`, so that later checks see the head as it will run."""
        self.head.values[key] = value
        self.report.override(code, evidence, key, value, "Stock vLLM needs that at the top of the head's config.")

    def check_width(self, expected: int) -> None:
        if expected != self.target.hidden_size:
            self.report.fault(
                "wrong_width",
                f"The head {self.head.name!r} is for a target of hidden size {expected}, but {self.target.name!r} has "
                f"{self.target.hidden_size}.",
                "Use a head that was trained for this target.",
            )

    def check_activation(self) -> None:
        if (activation := self.head.get("hidden_act", "silu")) != "silu":
            message = f"The head's hidden_act is {activation!r}, but vLLM's layer has only silu."
            self.report.fault("unsupported", message, "Use a head that was trained with silu.")

    def describe_sharing(self, *, own_embedding: bool, own_lm_head: bool) -> None:
        tied = bool(self.target.get("tie_word_embeddings"))
        owners = {"embed_tokens": "own" if own_embedding else "target", "lm_head": "own" if own_lm_head else "target"}
        words = {"own": "the head's own", "target": "the target's"}
        summary = "; ".join(f"{layer} is {words[owner]}" for layer, owner in owners.items())
        summary += ", which is tied to its embedding" if tied and not own_lm_head else ""
        self.report.fact("sharing", summary, **owners, target_ties_embeddings=tied)

    def describe_rope(self, *, shares_positions: bool = True) -> None:
        (theta, kind, parameters), (target_theta, target_kind, _) = _rope(self.head), _rope(self.target)
        positions, target_positions = _positions(self.head), _positions(self.target)
        summary = f"base {theta}, {kind}, {positions} positions"
        summary += f" (the target: base {target_theta}, {target_kind}, {target_positions})"
        self.report.fact("rope", summary, theta=theta, type=kind, positions=positions, parameters=parameters)

        written = self.head.raw.get("transformer_layer_config") or self.head.raw
        if shares_positions and written and "rope_theta" not in str(written) and theta != target_theta:
            self.report.warn(
                "default_rope",
                f"The head's config has no rope_theta, so it runs with {theta}, and the target with {target_theta}.",
                'That is right for the original EAGLE heads. If this one was trained otherwise, set "rope_theta".',
            )
        is_stretched = shares_positions and kind in _STRETCHABLE_ROPE
        if positions and target_positions and positions < target_positions and not is_stretched:
            self.report.warn(
                "few_positions",
                f"The draft has {positions} positions and the target {target_positions}; vLLM does not extend them.",
                f"Serve with --max-model-len {positions} or less, or use a draft with a longer context.",
            )

    def describe_memory(self, tensors: dict[str, Stored], num_layers: int) -> None:
        """Of the tensors that stay loaded, over all ranks."""
        dtype = str(self.target.get("dtype", self.target.get("torch_dtype")))
        width = 4 if dtype == "float32" else 2
        weights = sum(x.numel * width if x.dtype in UNQUANTIZED else x.nbytes for x in tensors.values())
        summary, cache = f"{size(weights)} of weights at {8 * width} bits", None
        if self.is_known:
            if self.head.get("kv_lora_rank"):
                per_layer = self.head.number("kv_lora_rank") + self.head.number("qk_rope_head_dim")
            else:
                per_layer = 2 * self.head.num_kv_heads * self.head.head_dim
            cache = num_layers * per_layer * width
            summary += f", and {size(cache)} of KV cache a token"
        if tensors:
            self.report.fact("memory", summary, weight_bytes=weights, kv_bytes_per_token=cache)


def _rope(config: Config) -> tuple[Any, str, dict[str, Any]]:
    parameters = config.section("rope_parameters") or config.section("rope_scaling")
    if isinstance(parameters.get("full_attention"), dict):  # some models have one set for each type of layer
        parameters = parameters["full_attention"]
    theta = parameters.get("rope_theta", config.get("rope_theta", 10000))
    numbers = {key: parameters.get(key) or 1 for key in ("factor", "original_max_position_embeddings")}
    for key, value in (numbers | {"rope_theta": theta}).items():
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise ValueError(f"The config of {config.name!r} needs a positive number for {key!r}, not {value!r}.")
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    return int(theta) if float(theta).is_integer() else theta, str(kind), parameters


def _positions(config: Config) -> int | None:
    _, kind, parameters = _rope(config)
    original, factor = parameters.get("original_max_position_embeddings"), parameters.get("factor")
    if "yarn" in kind and original and factor:
        return int(original * factor)
    if config.get("max_position_embeddings") is None:
        return None
    return int(config.number("max_position_embeddings") * (factor if factor and kind in ("linear", "dynamic") else 1))
