"""The files of an EAGLE-3 head."""

from graph_proposer.checkpoint.aux_layers import AUX_KEY, check_existence, check_order, chosen_layers, layer_ids
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Settings, Tensors, holds
from graph_proposer.checkpoint.pair import BORROWED, Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.quantization import check_copied_quantization
from graph_proposer.checkpoint.trainers import check_rotation
from graph_proposer.checkpoint.vocabulary import check_sharing, check_vocabulary
from graph_proposer.families.eagle.files import LLAMAS_BIASES, QKV, announce_biases, check_prefixed_class
from graph_proposer.families.eagle3.wiring import SPECULATORS_KEYS, check_wiring
from graph_proposer.families.family import FileRules

_LLAMA = "Eagle3LlamaForCausalLM"
_QWEN3 = "Eagle3Qwen3ForCausalLM"
# vLLM loads these into its class for Llama too.
_ALIASES = (
    "LlamaForCausalLMEagle3",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM",
    "Eagle3Qwen3vlForCausalLM",
)
_AUX_KEYS = {AUX_KEY: 0, "target_layer_ids": 1, "eagle_config.layer_ids": 0}
_LATER_HIDDEN_NORMS = r"layers\.[1-9]\d*\.hidden_norm"  # vLLM builds one for each layer, and uses only the first


def _is_named(head: Config) -> bool:
    return head.speculators_type == "eagle3" or (not head.speculators_type and "Eagle3" in head.written_names)


def _is_likely(head: Config) -> bool:
    return _is_named(head) or "draft_vocab_size" in head.raw


def _is_evident(head: Config, tensors: Tensors) -> bool:
    has_its_names = any(name == "d2t" or "midlayer." in name or "layers.0.hidden_norm" in name for name in tensors)
    return has_its_names or (_is_likely(head) and not holds(tensors, "model.embed_tokens"))


def _from_speculators(head: Config) -> Settings:
    architecture = f"Eagle3{str(head.get('model_type', 'llama')).capitalize()}ForCausalLM"
    settings = {key: head.raw.get(key, default) for key, default in SPECULATORS_KEYS.items()}
    return settings | Config(head.name, head.raw).pick(AUX_KEY) | {"architectures": [architecture]}


def _check(pair: Pair) -> None:
    head, report = pair.head, pair.report
    is_qwen3 = head.architecture in (_QWEN3, _QWEN3.removeprefix("Eagle3"))
    usual = _usual_settings(pair)
    if check_prefixed_class(pair, "Eagle3", _ALIASES, usual):  # another class may read any of these keys
        pair.check_activation()
        check_wiring(pair)
        announce_biases(pair, {"attention_bias": QKV} if is_qwen3 else LLAMAS_BIASES)
        check_rotation(pair, only_plain_rope=True)
        check_copied_quantization(pair)
    elif usual and pair.has_a_class is False:
        return  # the checks below depend on the class

    uses_aux = head.section("eagle_config").get("use_aux_hidden_state", True)
    state_width = head.number("target_hidden_size", head.hidden_size) if uses_aux else head.hidden_size
    pair.check_width(state_width, Finding.WRONG_WIDTH_FOR_ANY_CLASS)
    draft_size = head.number("draft_vocab_size", head.vocab_size)
    check_sharing(pair, draft_size)
    check_vocabulary(pair, draft_size, asserts_width=True)
    if uses_aux:
        _check_aux_layers(pair, counts_top_level=is_qwen3 or not pair.is_known)
    else:
        report.fact("aux_layers", "none: the head reads the target's last state", ids=[], is_default=False, key=None)
    pair.describe_rope()
    pair.check_rope_base()
    pair.describe_memory(pair.tensors, head.num_layers)

    if pair.is_known and "mask_hidden" in pair.tensors:
        message = "vLLM drops 'mask_hidden', because it does not draft in parallel with EAGLE-3."
        report.add(Finding.IGNORED_TENSORS, message, 'Use a head that was trained without "parallel_drafting".')
    guesses = pair.flipped(*LLAMAS_BIASES, "fc_norm", "norm_before_fc")
    guesses += [usual or {}, {"eagle_config": head.section("eagle_config") | {"use_aux_hidden_state": True}}]
    tensors = {name: tensor for name, tensor in pair.tensors.items() if name != "mask_hidden"}
    pair.take_inventory(tensors, optional=f"{BORROWED}|{_LATER_HIDDEN_NORMS}", guesses=guesses)


def _usual_settings(pair: Pair) -> Settings | None:
    """Returns the class that has the head's tensors, and the number of states that its fc takes."""
    head, tensors = pair.head, pair.tensors
    if not any(name.endswith("self_attn.q_proj.weight") for name in tensors):
        return None
    has_qk_norms = any("self_attn.q_norm" in name for name in tensors)
    settings: Settings = {"architectures": [_QWEN3 if has_qk_norms else _LLAMA]}
    settings["model_type"] = "qwen3" if has_qk_norms else "llama"
    if (fc := tensors.get("fc.weight")) and fc.shape:
        num_states = fc.shape[-1] // head.number("target_hidden_size", head.hidden_size)
        if num_states not in (0, head.get("num_aux_hidden_states", 3)):
            settings["num_aux_hidden_states"] = num_states
    return settings


def _check_aux_layers(pair: Pair, *, counts_top_level: bool) -> None:
    """`counts_top_level` says that vLLM's class sizes fc by a list at the top of the config. Llama's does not."""
    report, head = pair.report, pair.head
    depth = pair.target.num_layers
    default = [2, depth // 2, depth - 3]
    chosen, key = chosen_layers(pair, _AUX_KEYS)
    layers = chosen or default
    is_default = sorted(layers) == sorted(default)
    summary = f"{layers} of the target's {depth}: " + ("the default" if is_default else f"not the default {default}")
    report.fact("aux_layers", summary + (f", set by {key}" if key else ""), ids=layers, is_default=is_default, key=key)

    nested = layer_ids(pair, f"eagle_config.{AUX_KEY}")
    counted = chosen if counts_top_level and key == AUX_KEY else nested
    expected = head.number("num_aux_hidden_states", len(counted) or 3)
    if counts_top_level:
        expected = head.number("num_aux_layers", expected)

    if not check_existence(pair, layers, key or AUX_KEY):
        return
    if len(set(layers)) != expected:
        message = (
            f"The auxiliary layers {layers} give {len(set(layers))} states, but vLLM builds the head for {expected}."
        )
        cure = f'Set "{AUX_KEY}" at the top of the head\'s config to the layers that it was trained on.'
        if chosen and len(set(chosen)) == len(chosen):
            cure = f'If it was trained on these, set "num_aux_hidden_states" to {len(chosen)}.'
        report.add(Finding.AUX_LAYERS, message, cure)
    elif key:
        check_order(pair, chosen, key)

    # Trainers that nest the list mostly count a layer's output, which is one below vLLM's id.
    as_outputs = [layer + 1 for layer in nested]
    if nested and not chosen and sorted(default) not in (sorted(nested), sorted(as_outputs)):
        report.add(
            Finding.IGNORED_SETTING,
            f"vLLM ignores the auxiliary layers {nested} inside eagle_config, and feeds the head {default}.",
            f'At the top of the config, set "{AUX_KEY}" to {as_outputs} if the trainer counts layer outputs, as '
            f"SpecForge does, or else to {nested}.",
        )


RULES = FileRules(
    check=_check,
    is_evident=_is_evident,
    is_named=_is_named,
    is_likely=_is_likely,
    from_speculators=_from_speculators,
)
