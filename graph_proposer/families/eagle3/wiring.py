"""EAGLE-3 heads whose config would make vLLM wire them otherwise than they were trained.

Where the checkpoint is plain about its training, we override the config. Where it says two things, or something that
vLLM cannot do, that is a fault.
"""

import json
import math

from graph_proposer.checkpoint.inventory import holds
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.wording import some

# vLLM takes these from the top of a speculators config, with these defaults, over whatever the layer's config says.
SPECULATORS_KEYS = {
    "draft_vocab_size": None,
    "norm_before_residual": True,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
}
# Settings that trainers write and vLLM never reads, each with the value that matches what it does.
_UNREAD = {
    "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True, "use_mtp_layernorm": False,
    "parallel_drafting": False,
}  # fmt: skip


def check_wiring(pair: Pair) -> None:
    _misplaced_keys(pair)
    _unannounced_norms(pair)
    _unread_keys(pair)
    _unlisted_window(pair)
    _speculators_defaults(pair)


def _misplaced_keys(pair: Pair) -> None:
    head, nested = pair.head, pair.head.section("eagle_config")
    layer = head.raw.get("transformer_layer_config") or {}
    for key in SPECULATORS_KEYS:
        if key in layer and not head.is_written(key) and layer[key] != head.values.get(key):
            pair.override(
                Finding.SETTING_MADE_GOOD, f'vLLM ignores "{key}" in transformer_layer_config', key, layer[key]
            )
    for key in ("norm_before_residual", "fc_norm", "norm_output"):
        if nested.get(key) is None or bool(nested[key]) == bool(head.get(key)):
            continue
        if head.is_written(key):
            message = f'The config gives "{key}" one value at its top and another in eagle_config.'
            pair.report.add(
                Finding.IGNORED_SETTING,
                message,
                f'Give "{key}" the value that the head was trained with, in both places.',
            )
        else:
            pair.override(Finding.SETTING_MADE_GOOD, f'vLLM ignores "{key}" in eagle_config', key, bool(nested[key]))

    key = "use_aux_hidden_state"
    if head.get(key) is False and nested.get(key, True):
        message = f'vLLM ignores "{key}": false at the top of the config'
        if key in nested or holds(pair.tensors, "fc"):
            cure = f'If it was trained on auxiliary states, remove "{key}". Or else move it there, and remove any fc.'
            pair.report.add(Finding.IGNORED_SETTING, f"{message}, and reads it in eagle_config.", cure)
        else:
            pair.override(Finding.SETTING_MADE_GOOD, message, "eagle_config", nested | {key: False})


def _unannounced_norms(pair: Pair) -> None:
    head, nested = pair.head, pair.head.section("eagle_config")
    for module, key in (("input_norm", "norm_before_fc"), ("fc_norm.0", "fc_norm")):
        if holds(pair.tensors, module) and not (head.get(key) or head.is_written(key) or key in nested):
            pair.override(
                Finding.TENSORS_MADE_GOOD, f"The head has {module}, which its config does not mention", key, True
            )


def _unread_keys(pair: Pair) -> None:
    head = pair.head
    for key, usual in _UNREAD.items():
        if bool(value := head.section("eagle_config").get(key, head.get(key, usual))) != usual:
            message = f'vLLM ignores "{key}": {json.dumps(value)}, which changes the head\'s maths.'
            pair.report.add(
                Finding.IGNORED_SETTING, message, f'Use a head that was trained with "{key}": {json.dumps(usual)}.'
            )


def _unlisted_window(pair: Pair) -> None:
    """vLLM gives a window only to the layers that layer_types lists as sliding."""
    head, target = pair.head, pair.target
    if not head.get("sliding_window") or head.get("layer_types") or not head.get("use_sliding_window", True):
        return
    window = head.number("sliding_window")
    message = "The head has a sliding_window but no layer_types"
    all_sliding = ["sliding_attention"] * head.num_layers
    cure = f'If it was trained so, set "layer_types" to {json.dumps(all_sliding)}. Or else remove "sliding_window".'
    if window >= target.get("max_position_embeddings", math.inf):  # no text is longer
        return
    if head.get("use_sliding_window"):
        pair.override(Finding.SETTING_MADE_GOOD, message, "layer_types", all_sliding)
    elif window == target.get("sliding_window"):  # a head's config starts as a copy of its target's
        pair.report.add(Finding.SETTING_MADE_GOOD, f"{message}. It is taken for a copy of the target's.", cure)
    else:
        pair.report.add(
            Finding.IGNORED_SETTING, f"{message}, and vLLM applies it only to the layers listed there.", cure
        )


def _speculators_defaults(pair: Pair) -> None:
    raw = pair.head.raw
    if "speculators_model_type" not in raw:
        return
    layer = raw.get("transformer_layer_config") or {}
    if absent := [key for key in ("hidden_act", "rms_norm_eps") if key not in layer]:
        message = f"transformer_layer_config lacks {some(absent)}, and vLLM has no defaults for this format."
        pair.report.add(Finding.MISSING_SETTING, message, f"Add {some(absent)} there, as the head was trained.")
    if "norm_before_residual" not in raw | layer:
        pair.report.add(
            Finding.AMBIGUOUS_SETTING,
            "The config has no norm_before_residual. vLLM takes that as true, and the speculators library as false.",
            'Set "norm_before_residual" to the value that the head was trained with.',
        )
