"""Which of the target's layers feed a draft. vLLM's id `i` is the stream that enters layer `i`."""

from collections.abc import Mapping
from typing import Any

from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding

AUX_KEY = "eagle_aux_hidden_state_layer_ids"


def layer_ids(pair: Pair, key: str) -> list[int]:
    """Returns the list under a key of the head's config. A dot in `key` leads into a section."""
    section, _, leaf = key.rpartition(".")
    value: Any = pair.head.section(section).get(leaf) if section else pair.head.get(leaf)
    if not value or (isinstance(value, list | tuple) and all(type(item) is int for item in value)):
        return list(value or ())
    cure = f'Write "{leaf}" as a list of layer numbers, such as [2, 4, 5].'
    pair.report.add(Finding.AUX_LAYERS, f"{key!r} is {value!r}.", cure)
    return []


def chosen_layers(pair: Pair, offsets: Mapping[str, int]) -> tuple[list[int], str | None]:
    """Returns vLLM's ids and their key. `offsets` has the keys in vLLM's order, each with what vLLM adds to its ids."""
    for key, offset in offsets.items():
        if layers := layer_ids(pair, key):
            return [layer + offset for layer in layers], key
    return [], None


def check_existence(pair: Pair, layers: list[int], key: str) -> bool:
    """Returns whether the target has all these layers."""
    depth = pair.target.num_layers
    if absent := [layer for layer in layers if not 0 <= layer <= depth]:
        message = f"The auxiliary layers {absent} do not exist: the target has ids 0 to {depth}."
        cure = f'Use a draft that was trained for this target, or set "{key}" to the layers that it was trained on.'
        pair.report.add(Finding.AUX_LAYERS, message, cure)
    return not absent


def check_order(pair: Pair, layers: list[int], key: str) -> None:
    if layers != sorted(layers):
        pair.report.add(
            Finding.AUX_ORDER,
            f"The auxiliary layers are listed as {layers}, but vLLM joins them in ascending order.",
            f'Set "{key}" to {sorted(layer_ids(pair, key))}. If training joined them as listed, also reorder the '
            "column blocks of fc.",
        )
