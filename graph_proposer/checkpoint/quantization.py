"""A head that the quantizer left alone, in a checkpoint whose config does not say so.

vLLM builds the head with the target's quantization, casts the weights into it, and leaves the scales uninitialized.
"""

import re
from fnmatch import fnmatch
from typing import Any

from graph_proposer.checkpoint.inventory import FUSED
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.weights import UNQUANTIZED

# The keys that list a scheme's unquantized layers. For GPTQ and AWQ, vLLM finds those layers from the files.
LISTS = {
    "compressed-tensors": ("ignore",),
    "modelopt": ("ignore", "exclude_modules"),
    "fp8": ("ignored_layers", "modules_to_not_convert"),
}
# The projection that joins the embedding and the state is a layer that can be quantized only in Qwen's heads.
QUANTIZABLE = re.compile(r"(.*\.(?:self_attn|mlp)\.(?!indexer).*_proj\w*|mtp\.fc)\.weight")


def check_copied_quantization(pair: Pair) -> None:
    """DeepSpec copies the whole of its target's config, and trains in a float dtype whatever that says."""
    scheme = pair.head.section("quantization_config")
    if (method := str(scheme.get("quant_method"))) not in LISTS or any("scale" in name for name in pair.tensors):
        return
    listed = [entry for key in LISTS[method] for entry in scheme.get(key) or ()]
    weights = {match[1]: x for name, x in pair.tensors.items() if (match := QUANTIZABLE.fullmatch(name))}
    is_plain = all(x.dtype in UNQUANTIZED for x in weights.values())
    # vLLM numbers a head's layers after the target's, so an entry counts if it names the same part of any layer.
    listed += [re.sub(r".*layers\.\d+\.", "", entry) for entry in map(str, listed)]
    if is_plain and any(is_quantized(layer, scheme) and not is_listed(layer, listed) for layer in weights):
        pair.report.add(
            Finding.UNLISTED_LAYERS,
            f"The head's weights are not quantized, but its quantization_config makes vLLM load them as {method}.",
            "Remove \"quantization_config\" from the head's config: the trainer has copied it from the target's.",
        )


def is_quantized(layer: str, scheme: dict[str, Any]) -> bool:
    if scheme["quant_method"] == "compressed-tensors":
        groups = [group for group in (scheme.get("config_groups") or {}).values() if isinstance(group, dict)]
        targets = [target for group in groups if group.get("weights") for target in group.get("targets") or ()]
        return "Linear" in targets or is_listed(layer, targets)
    if scheme["quant_method"] == "modelopt":  # vLLM makes an exception of fc; a mixed scheme lists what it quantized
        return layer != "mtp.fc" and scheme.get("quant_algo") not in (None, "MIXED_PRECISION")
    return True


def is_listed(layer: str, entries: Any) -> bool:
    """Whether an entry names the layer in any scheme's way. In doubt, the checkpoint is not refused."""
    parent, _, leaf = layer.rpartition(".")
    names = [layer, *(f"{parent}.{fused}" for fused, parts in FUSED.items() if leaf in parts)]
    return any(_matches(name, str(entry)) for entry in entries or () for name in names)


def _matches(name: str, entry: str) -> bool:
    if entry.startswith("re:"):
        return bool(re.match(entry.removeprefix("re:"), name))
    return fnmatch(name, entry) if "*" in entry else f".{entry}." in f".{name}."
