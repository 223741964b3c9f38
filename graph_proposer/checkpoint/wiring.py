"""EAGLE heads whose config would make vLLM wire them otherwise than they were trained.

Where the checkpoint is plain about its training, we override the config. Where it says two things, or something that
vLLM cannot do, that is a fault.
"""

import json
import math

from graph_proposer.checkpoint.config import SPECULATORS_KEYS
from graph_proposer.checkpoint.layout import holds
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.quantization import check_copied_quantization
from graph_proposer.checkpoint.report import some
from graph_proposer.checkpoint.trainers import check_rotation
from graph_proposer.checkpoint.values import is_zero

# Settings that trainers write and vLLM never reads, each with the value that matches what it does.
_UNREAD = {
    "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True, "use_mtp_layernorm": False,
    "parallel_drafting": False,
}  # fmt: skip


def check_wiring(pair: Pair, layer_kind: str | None) -> None:
    if layer_kind is None:  # a class that we do not know may read any of these keys
        return
    if pair.report.family == "eagle3":
        _misplaced_keys(pair)
        _unannounced_norms(pair)
        _unread_keys(pair)
        _unlisted_window(pair)
        _speculators_defaults(pair)
    _unannounced_biases(pair, layer_kind)
    check_rotation(pair)
    check_copied_quantization(pair)


def _misplaced_keys(pair: Pair) -> None:
    head, nested = pair.head, pair.head.section("eagle_config")
    layer = head.raw.get("transformer_layer_config") or {}
    for key in SPECULATORS_KEYS:
        if key in layer and not head.is_written(key) and layer[key] != head.values.get(key):
            pair.override("ignored_setting", f'vLLM ignores "{key}" in transformer_layer_config', key, layer[key])
    for key in ("norm_before_residual", "fc_norm", "norm_output"):
        if nested.get(key) is None or bool(nested[key]) == bool(head.get(key)):
            continue
        if head.is_written(key):
            message = f'The config gives "{key}" one value at its top and another in eagle_config.'
            pair.report.fault("ignored_setting", message, "Give both the value that the head was trained with.")
        else:
            pair.override("ignored_setting", f'vLLM ignores "{key}" in eagle_config', key, bool(nested[key]))

    key = "use_aux_hidden_state"
    if head.get(key) is False and nested.get(key, True):
        message = f'vLLM ignores "{key}": false at the top of the config'
        if key in nested or holds(pair.tensors, "fc"):
            cure = "If the head was trained on auxiliary states, remove it. Or else move it there, and remove any fc."
            pair.report.fault("ignored_setting", f"{message}, and reads it in eagle_config.", cure)
        else:
            pair.override("ignored_setting", message, "eagle_config", nested | {key: False})


def _unannounced_norms(pair: Pair) -> None:
    head, nested = pair.head, pair.head.section("eagle_config")
    for module, key in (("input_norm", "norm_before_fc"), ("fc_norm.0", "fc_norm")):
        if holds(pair.tensors, module) and not (head.get(key) or head.is_written(key) or key in nested):
            pair.override("ignored_tensors", f"The head has {module}, which its config does not mention", key, True)


def _unannounced_biases(pair: Pair, layer_kind: str) -> None:
    """transformers writes these keys as false whether or not the trainer reads them. A trained bias is proof."""
    head, is_eagle1 = pair.head, pair.report.family == "eagle"
    biases = {name.split(".")[-2]: x for name, x in pair.tensors.items() if name.endswith("_proj.bias")}
    attention = biases.keys() & {"q_proj", "k_proj", "v_proj", "o_proj"}
    if is_eagle1 and head.get("bias") and "fc.bias" in pair.tensors and "o_proj" not in attention:
        pair.override("ignored_setting", 'vLLM takes "bias" for attention, and this head for fc', "bias", False)

    qkv = {"q_proj", "k_proj", "v_proj"}
    governed = {"attention_bias": qkv | {"o_proj"} if layer_kind == "llama" else qkv}
    if layer_kind == "llama":
        governed["mlp_bias"] = {"gate_proj", "up_proj", "down_proj"}
    if is_eagle1 and attention == qkv:
        governed["qkv_bias"] = qkv
    for key, layers in governed.items():
        is_on = head.get(key) or (key == "attention_bias" and is_eagle1 and head.get("bias"))
        if not is_on and layers <= biases.keys() and not all(is_zero(biases[layer]) for layer in layers):
            pair.override("ignored_tensors", f"The head has biases in {some(sorted(layers))}", key, True)


def _unread_keys(pair: Pair) -> None:
    head = pair.head
    for key, usual in _UNREAD.items():
        if bool(value := head.section("eagle_config").get(key, head.get(key, usual))) != usual:
            message = f'vLLM ignores "{key}": {json.dumps(value)}, which changes the head\'s maths.'
            pair.report.fault("ignored_setting", message, "Use a head that was trained without it.")


def _unlisted_window(pair: Pair) -> None:
    """vLLM gives a window only to the layers that layer_types lists as sliding."""
    head, target = pair.head, pair.target
    if not head.get("sliding_window") or head.get("layer_types") or not head.get("use_sliding_window", True):
        return
    window, message = head.number("sliding_window"), "The head has a sliding_window but no layer_types"
    cure = 'Set "layer_types" to "sliding_attention" for each layer if it was trained so, or else remove the window.'
    if window >= target.get("max_position_embeddings", math.inf):  # no text is longer
        return
    if head.get("use_sliding_window"):
        pair.override("ignored_setting", message, "layer_types", ["sliding_attention"] * head.num_layers)
    elif window == target.get("sliding_window"):  # a head's config starts as a copy of its target's
        pair.report.warn("ignored_setting", f"{message}. It is taken for a copy of the target's.", cure)
    else:
        pair.report.fault("ignored_setting", f"{message}, and vLLM applies it only to the layers listed there.", cure)


def _speculators_defaults(pair: Pair) -> None:
    raw = pair.head.raw
    if "speculators_model_type" not in raw:
        return
    layer = raw.get("transformer_layer_config") or {}
    if absent := [key for key in ("hidden_act", "rms_norm_eps") if key not in layer]:
        message = f"transformer_layer_config lacks {some(absent)}, and vLLM has no defaults for this format."
        pair.report.fault("missing_setting", message, "Add the values that the head was trained with.")
    if "norm_before_residual" not in raw | layer:
        pair.report.fault(
            "ambiguous_setting",
            "The config has no norm_before_residual. vLLM takes that as true, and the speculators library as false.",
            'Set "norm_before_residual" to the value that the head was trained with.',
        )
