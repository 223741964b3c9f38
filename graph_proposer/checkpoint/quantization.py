"""A head that the quantizer left alone, in a checkpoint whose config does not say so.

vLLM builds the head with the target's quantization, casts the weights into it, and leaves the scales uninitialized.
"""

import json
import re
from fnmatch import fnmatch
from typing import Any

from graph_proposer.checkpoint.layout import FUSED
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.weights import UNQUANTIZED

# The keys that list a scheme's unquantized layers. For GPTQ and AWQ, vLLM finds those layers from the files.
_LISTS = {
    "compressed-tensors": ("ignore",),
    "modelopt": ("ignore", "exclude_modules"),
    "fp8": ("ignored_layers", "modules_to_not_convert"),
}
# The projection that joins the embedding and the state is a layer that can be quantized only in Qwen's heads.
_QUANTIZABLE = re.compile(r"(.*\.(?:self_attn|mlp)\.(?!indexer).*_proj\w*|mtp\.fc)\.weight")


def check_unquantized_layers(pair: Pair) -> None:
    scheme = pair.head.section("quantization_config")
    if (method := str(scheme.get("quant_method"))) not in _LISTS:
        return
    key = next((key for key in _LISTS[method] if scheme.get(key)), _LISTS[method][0])
    matches = (_QUANTIZABLE.fullmatch(name) for name, x in pair.tensors.items() if x.dtype in UNQUANTIZED)
    layers = [match[1] for match in matches if match and f"{match[1]}.weight_scale" not in pair.tensors]
    layers = [_as_vllm_names_it(layer, pair.head.num_layers) for layer in layers]
    layers = [layer for layer in layers if _is_quantized(layer, scheme) and not _is_listed(layer, scheme.get(key))]
    if not layers:
        return
    # vLLM's experts are one module. Only compressed-tensors asks for each of them by name.
    ending = {"compressed-tensors": r"re:\1\\..*", "modelopt": r"\1*", "fp8": r"\1"}[method]
    entries = sorted({re.sub(r"(.*\.experts)\.\d+\..*", ending, layer) for layer in layers})
    pair.report.fault(
        "unlisted_layers",
        f"{len(layers)} layers of the MTP head are not quantized, but vLLM would load them as {method}.",
        f'Add these to "{key}" in the quantization_config of config.json: {json.dumps(entries)}.',
    )


def check_copied_quantization(pair: Pair) -> None:
    """DeepSpec copies the whole of its target's config, and trains in a float dtype whatever that says."""
    scheme = pair.head.section("quantization_config")
    if (method := str(scheme.get("quant_method"))) not in _LISTS or any("scale" in name for name in pair.tensors):
        return
    listed = [entry for key in _LISTS[method] for entry in scheme.get(key) or ()]
    weights = {match[1]: x for name, x in pair.tensors.items() if (match := _QUANTIZABLE.fullmatch(name))}
    is_plain = all(x.dtype in UNQUANTIZED for x in weights.values())
    # vLLM numbers a head's layers after the target's, so an entry counts if it names the same part of any layer.
    listed += [re.sub(r".*layers\.\d+\.", "", entry) for entry in map(str, listed)]
    if is_plain and any(_is_quantized(layer, scheme) and not _is_listed(layer, listed) for layer in weights):
        pair.report.fault(
            "unlisted_layers",
            f"The head's weights are not quantized, but its quantization_config makes vLLM load them as {method}.",
            "Remove \"quantization_config\" from the head's config: the trainer has copied it from the target's.",
        )


def _as_vllm_names_it(layer: str, depth: int) -> str:
    """It matches the list against its own names, in which MiMo's and ERNIE's heads follow the target's layers."""
    return re.sub(r"^model\.mtp_(?:layers|block)\.(\d+)", lambda match: f"model.layers.{depth + int(match[1])}", layer)


def _is_quantized(layer: str, scheme: dict[str, Any]) -> bool:
    if scheme["quant_method"] == "compressed-tensors":
        groups = [group for group in (scheme.get("config_groups") or {}).values() if isinstance(group, dict)]
        targets = [target for group in groups if group.get("weights") for target in group.get("targets") or ()]
        return "Linear" in targets or _is_listed(layer, targets)
    if scheme["quant_method"] == "modelopt":  # vLLM makes an exception of fc; a mixed scheme lists what it quantized
        return layer != "mtp.fc" and scheme.get("quant_algo") not in (None, "MIXED_PRECISION")
    return True


def _is_listed(layer: str, entries: Any) -> bool:
    """By any of the ways in which some scheme matches names: in doubt, the checkpoint is not refused."""
    parent, _, leaf = layer.rpartition(".")
    names = [layer, *(f"{parent}.{fused}" for fused, parts in FUSED.items() if leaf in parts)]
    return any(_matches(name, str(entry)) for entry in entries or () for name in names)


def _matches(name: str, entry: str) -> bool:
    if entry.startswith("re:"):
        return bool(re.match(entry.removeprefix("re:"), name))
    return fnmatch(name, entry) if "*" in entry else f".{entry}." in f".{name}."
