"""Which of the target's layers feed an EAGLE-3 head. Id `i` is the stream that enters layer `i`."""

from typing import Any

from graph_proposer.checkpoint.pair import Pair

_KEY = "eagle_aux_hidden_state_layer_ids"


def layer_ids(pair: Pair, key: str, value: Any) -> list[int]:
    if not value or (isinstance(value, list | tuple) and all(type(item) is int for item in value)):
        return list(value or ())
    pair.report.fault("aux_layers", f"{key!r} is {value!r}.", "Write it as a list of layer numbers, such as [2, 4, 5].")
    return []


def check_order(pair: Pair, layers: list[int]) -> None:
    if layers != sorted(layers):
        pair.report.fault(
            "aux_order",
            f"The auxiliary layers are listed as {layers}, but vLLM joins them in ascending order.",
            "List them in ascending order. If training joined them as listed, also reorder the column blocks of fc.",
        )


def _chosen(pair: Pair) -> tuple[list[int], str | None]:
    """The ids that vLLM takes from the config, and the key that it finds them under."""
    head = pair.head
    for key, value, offset in (
        (_KEY, head.get(_KEY), 0),
        ("target_layer_ids", head.get("target_layer_ids"), 1),
        ("eagle_config.layer_ids", head.section("eagle_config").get("layer_ids"), 0),
    ):
        if value:
            return [layer + offset for layer in layer_ids(pair, key, value)], key
    return [], None


def check_aux_layers(pair: Pair, *, counts_top_level: bool) -> int:
    """Returns the number of states that vLLM builds `fc` for."""
    report, head, depth = pair.report, pair.head, pair.target.num_layers
    default = [2, depth // 2, depth - 3]
    chosen, key = _chosen(pair)
    layers = chosen or default
    is_default = sorted(layers) == sorted(default)
    summary = f"{layers} of the target's {depth}: " + ("the default" if is_default else f"not the default {default}")
    report.fact("aux_layers", summary + (f", set by {key}" if key else ""), ids=layers, is_default=is_default, key=key)

    nested = layer_ids(pair, f"eagle_config.{_KEY}", head.section("eagle_config").get(_KEY))
    listed = (head.get(_KEY) if counts_top_level else None) or nested
    expected = head.number("num_aux_hidden_states", len(listed) or 3)
    if counts_top_level:
        expected = head.number("num_aux_layers", expected)

    name_them = f'Set "{_KEY}" at the top of the head\'s config to the layers that it was trained on.'
    if absent := [layer for layer in layers if not 0 <= layer <= depth]:
        message = f"The auxiliary layers {absent} do not exist: the target has ids 0 to {depth}."
        report.fault("aux_layers", message, f"Use a head that was trained for this target. Or: {name_them}")
    elif len(set(layers)) != expected:
        is_uncounted = chosen and len(set(chosen)) == len(chosen)
        report.fault(
            "aux_layers",
            f"The auxiliary layers {layers} give {len(set(layers))} states, but vLLM builds the head for {expected}.",
            f'If it was trained on these, set "num_aux_hidden_states" to {len(chosen)}.' if is_uncounted else name_them,
        )
    else:
        check_order(pair, chosen)

    # Trainers that nest the list mostly count a layer's output, which is one below vLLM's id.
    as_outputs = [layer + 1 for layer in nested]
    if nested and not chosen and sorted(default) not in (sorted(nested), sorted(as_outputs)):
        report.fault(
            "ignored_setting",
            f"vLLM ignores the auxiliary layers {nested} inside eagle_config, and feeds the head {default}.",
            f'Set "{_KEY}" at the top of the config: to {as_outputs} if the trainer counts layer outputs, as SpecForge '
            f"does, or else to {nested}.",
        )
    return expected
