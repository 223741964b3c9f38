"""A head and its target: the checks and facts that all families have in common."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Inventory, Settings, Tensors, sizes_in, unquantized_shapes, zero_biases
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Report, as_text
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.values import search_for_nan
from graph_proposer.checkpoint.weights import UNQUANTIZED, Stored
from graph_proposer.checkpoint.wording import size, some

_STRETCHABLE_ROPE = "default", "linear", "llama3", "ntk", "proportional"
# A draft may take these from its target. Whether it can, and whether it needs d2t, is checked from the files.
BORROWED = r"embed_tokens|lm_head|draft_id_to_target_id"


@dataclass
class Pair:
    report: Report
    target: Config
    head: Config
    head_files: Source | None  # without them only the configs are compared
    tokenizer_files: Source | None = None  # the target's
    tensors: dict[str, Stored] = field(default_factory=dict)
    is_read: bool = False  # whether `tensors` are all that the head has
    is_quantized: bool = False
    is_quantized_for_ascend: bool = False
    k: int | None = None  # the server's, where there is one
    hf_overrides: object = None  # the server's. vLLM applies their RoPE settings to the draft too
    has_a_class: bool | None = None  # whether vLLM has found one for the head. None if vLLM was not asked
    family_classes: Collection[str] = ()  # the classes of vLLM's that the head's family has the maths of
    is_known: bool = True  # whether we have rules for the head's class

    def check_class(self, name: str, known: Collection[str], usual: Settings | None = None) -> bool:
        """Returns whether we have rules for the class that vLLM will look for under `name`.

        `usual` are the settings under which vLLM loads a draft with these tensors, if the family can tell.
        """
        self.is_known = name in known or name in self.family_classes
        if self.is_known:
            return True
        if usual and self.has_a_class is False:
            message = f"vLLM has no class {name!r} for this method, unless a plugin adds it."
            cure = f"Its tensors are of a class that vLLM has. Set {as_text(usual)} in its config."
            self.report.add(Finding.UNKNOWN_ARCHITECTURE, message, cure)
        else:
            message = f"graph-proposer has no rules for {name!r}, so it cannot say that the draft will run as trained."
            self.report.add(Finding.NOT_INSPECTED, message, "Watch the acceptance rate when you first serve it.")
        return False

    def take_inventory(
        self, tensors: Tensors, *, optional: str, guesses: Iterable[Settings] = (), is_inside_target: bool = False
    ) -> None:
        """Lists these tensors, for vLLM's loader to judge. `Inventory` explains the arguments."""
        if not tensors:
            return
        shapes, packed = unquantized_shapes(tensors, is_quantized=self.is_quantized)
        inventory = self.report.inventory = Inventory(
            shapes=shapes,
            packed=packed,
            zero_biases=zero_biases(tensors),
            optional=optional,
            is_known=self.is_known,
            is_quantized=self.is_quantized,
            is_quantized_for_ascend=self.is_quantized_for_ascend,
            is_inside_target=is_inside_target,
            is_speculators=bool(self.head.speculators_type),
        )
        if self.is_known and not is_inside_target:
            sizes = {} if packed else sizes_in(tensors, self.head)
            inventory.guesses = [guess for guess in (sizes, *guesses) if guess]

    def flipped(self, *keys: str) -> list[Settings]:
        """Returns a guess for each of these switches: that the config has it the wrong way."""
        return [{key: not self.head.get(key)} for key in keys]

    def override(self, finding: Finding, evidence: str, key: str, value: Any) -> None:
        """Start-up will set this key. It is set in `head` too, so that later checks see the head as it will run."""
        self.head.values[key] = value
        self.report.override(finding, evidence, key, value, "Stock vLLM needs that at the top of the head's config.")

    def check_width(self, expected: int, finding: Finding = Finding.WRONG_WIDTH) -> None:
        if expected != self.target.hidden_size:
            self.report.add(
                finding,
                f"The head {self.head.name!r} is for a target of hidden size {expected}, but {self.target.name!r} has "
                f"{self.target.hidden_size}.",
                'Use a head that was trained for this target, as "model" in --speculative-config.',
            )

    def check_activation(self) -> None:
        if (activation := self.head.get("hidden_act", "silu")) != "silu":
            message = f"The head's hidden_act is {activation!r}, but vLLM's layer has only silu."
            self.report.add(Finding.UNSUPPORTED, message, 'Use a head that was trained with "hidden_act": "silu".')

    def check_finite(self, budget: int) -> None:
        broken, scanned, total = search_for_nan(self.tensors, budget)
        extent = f"all {size(total)}" if scanned == total else f"a sample of {size(scanned)} in {size(total)}"
        self.report.fact("values", f"{extent} searched for NaN and infinity", scanned_bytes=scanned, total_bytes=total)
        if broken:
            cure = (
                "Export the head again from a training step that had not diverged, in a dtype that does not overflow."
            )
            self.report.add(Finding.NOT_FINITE, f"There is NaN or infinity in {some(broken)}.", cure)

    def describe_sharing(self, *, own_embedding: bool, own_lm_head: bool) -> None:
        tied = bool(self.target.get("tie_word_embeddings"))
        owners = {"embed_tokens": "own" if own_embedding else "target", "lm_head": "own" if own_lm_head else "target"}
        words = {"own": "the head's own", "target": "the target's"}
        summary = "; ".join(f"{layer} is {words[owner]}" for layer, owner in owners.items())
        summary += ", which is tied to its embedding" if tied and not own_lm_head else ""
        self.report.fact("sharing", summary, **owners, target_ties_embeddings=tied)

    def describe_rope(self, *, shares_positions: bool = True) -> None:
        """vLLM extends the positions of a draft that `shares_positions` with its target, if its kind of RoPE allows."""
        theta, kind, parameters = _rope(self.head)
        target_theta, target_kind, _ = _rope(self.target)
        positions, target_positions = _positions(self.head), _positions(self.target)
        summary = f"base {theta}, {kind}, {positions} positions"
        summary += f" (the target: base {target_theta}, {target_kind}, {target_positions})"
        self.report.fact("rope", summary, theta=theta, type=kind, positions=positions, parameters=parameters)

        is_stretched = shares_positions and kind in _STRETCHABLE_ROPE
        if positions and target_positions and positions < target_positions and not is_stretched:
            self.report.add(
                Finding.FEW_POSITIONS,
                f"The draft has {positions} positions and the target {target_positions}; vLLM does not extend them.",
                f"Serve with --max-model-len {positions} or less, or use a draft with a longer context.",
            )

    def check_rope_base(self) -> None:
        """For a head that most trainers give the base of its target."""
        theta, target_theta = _rope(self.head)[0], _rope(self.target)[0]
        written = self.head.raw.get("transformer_layer_config") or self.head.raw
        if written and "rope_theta" not in str(written) and theta != target_theta:
            self.report.add(
                Finding.DEFAULT_ROPE,
                f"The head's config has no rope_theta, so it runs with {theta}, and the target with {target_theta}.",
                "That is right for the original EAGLE heads. If this one was trained with the target's, set "
                f'"rope_theta" to {target_theta}.',
            )

    def describe_memory(self, tensors: Tensors, num_layers: int) -> None:
        """Counts these tensors over all ranks. vLLM does not load t2d."""
        tensors = {name: tensor for name, tensor in tensors.items() if name != "t2d"}
        dtype = str(self.target.get("dtype", self.target.get("torch_dtype")))
        width = 4 if dtype == "float32" else 2
        weights = sum(x.numel * width if x.dtype in UNQUANTIZED else x.nbytes for x in tensors.values())
        summary = f"{size(weights)} of weights at {8 * width} bits"
        cache = None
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
    """Returns the base, the kind and all the parameters."""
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
