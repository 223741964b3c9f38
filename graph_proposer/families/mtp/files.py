"""The files of an MTP head, which usually lives inside its target's checkpoint."""

import json
import re

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Tensors
from graph_proposer.checkpoint.pair import BORROWED, Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.quantization import LISTS, QUANTIZABLE, is_listed, is_quantized
from graph_proposer.checkpoint.weights import UNQUANTIZED
from graph_proposer.families.draft_model.files import PLAIN_MODELS
from graph_proposer.families.eagle3.files import RULES as EAGLE3
from graph_proposer.families.family import FileRules

# The targets whose heads we have rules for, by model_type.
_QWEN_TYPES = "qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"
_DEEPSEEK_TYPES = "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"
_KNOWN_TYPES = *_QWEN_TYPES, *_DEEPSEEK_TYPES, "glm4_moe", "mimo", "ernie4_5_moe"
_COUNT_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules", "num_mtp_layers"
_REPLACED = r"embed_tokens|\.head\."  # vLLM puts the target's layers in their place
_OF_SOME_RELEASES = r"\.(indexer|shared_expert_gate)\.|e_score_correction_bias$"


def _is_head_tensor(config: Config, name: str) -> bool:
    layer = re.match(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.", name)
    return "mtp" in name or "nextn" in name or bool(layer and int(layer[1]) >= config.num_layers)


def _is_evident(head: Config, tensors: Tensors) -> bool:
    return any(_is_head_tensor(head, name) for name in tensors)


def _may_be_a_variant(pair: Pair) -> bool:
    """Some publishers ship the head apart, as a small model with no MTP in its tensors' names."""
    if pair.tensors or pair.head.name == pair.target.name:
        return True
    return pair.head.architecture not in PLAIN_MODELS and not EAGLE3.is_likely(pair.head)


def _num_modules(config: Config) -> int:
    if config.get("model_type") in _QWEN_TYPES and not config.pick(*_COUNT_KEYS):  # Qwen3-Next's config has no count
        return 1
    return next((config.number(key) for key in _COUNT_KEYS if config.get(key)), 0)


def _check(pair: Pair) -> None:
    head, report = pair.head, pair.report
    pair.is_known = head.get("model_type") in _KNOWN_TYPES
    if why := _why_there_is_no_head(pair):
        return report.add(
            Finding.NO_MTP_HEAD,
            f"{head.name!r} has no MTP head: {why}.",
            'Name a separate head as "model" in --speculative-config, or use a release of the model that kept its MTP '
            "weights: fine-tuned and quantized copies often drop them.",
        )
    if pair.is_known or pair.check_class(head.architecture, known=()):
        pair.check_width(head.hidden_size)
        pair.describe_sharing(own_embedding=False, own_lm_head=False)
    size = head.vocab_size
    report.fact("vocabulary", f"the target's {size} tokens", draft_size=size, target_size=size, has_d2t=False)
    pair.describe_rope()
    pair.check_rope_base()

    loaded = {name: x for name, x in pair.tensors.items() if not re.search(_REPLACED, name)}
    pair.describe_memory(loaded, _num_modules(head))
    _check_unquantized_layers(pair)
    compared = {name: x for name, x in loaded.items() if not re.search(_OF_SOME_RELEASES, name)}
    pair.take_inventory(compared, optional=f"{BORROWED}|{_REPLACED}|{_OF_SOME_RELEASES}", is_inside_target=True)


def _why_there_is_no_head(pair: Pair) -> str | None:
    """An unknown kind of head may name its count otherwise, and one in a checkpoint of its own its tensors too."""
    if pair.is_read and not pair.tensors and (pair.is_known or pair.head.name == pair.target.name):
        return "its checkpoint holds no MTP tensors"
    if pair.is_known and not _num_modules(pair.head):
        return 'its config counts no modules, as in "num_nextn_predict_layers"'
    return None


def _check_unquantized_layers(pair: Pair) -> None:
    """A quantizer may leave the head alone without listing it. vLLM then casts its weights, with no scales."""
    scheme = pair.head.section("quantization_config")
    if (method := str(scheme.get("quant_method"))) not in LISTS:
        return
    key = next((key for key in LISTS[method] if scheme.get(key)), LISTS[method][0])
    matches = (QUANTIZABLE.fullmatch(name) for name, x in pair.tensors.items() if x.dtype in UNQUANTIZED)
    layers = [match[1] for match in matches if match and f"{match[1]}.weight_scale" not in pair.tensors]
    layers = [_as_vllm_names_it(layer, pair.head.num_layers) for layer in layers]
    layers = [layer for layer in layers if is_quantized(layer, scheme) and not is_listed(layer, scheme.get(key))]
    if not layers:
        return
    # vLLM's experts are one module. Only compressed-tensors asks for each of them by name.
    ending = {"compressed-tensors": r"re:\1\\..*", "modelopt": r"\1*", "fp8": r"\1"}[method]
    entries = sorted({re.sub(r"(.*\.experts)\.\d+\..*", ending, layer) for layer in layers})
    pair.report.add(
        Finding.UNLISTED_LAYERS,
        f"{len(layers)} layers of the MTP head are not quantized, but vLLM would load them as {method}.",
        f'Add these to "{key}" in the quantization_config of config.json: {json.dumps(entries)}.',
    )


def _as_vllm_names_it(layer: str, depth: int) -> str:
    """vLLM matches the list against its own names, in which MiMo's and ERNIE's heads follow the target's layers."""
    return re.sub(r"^model\.mtp_(?:layers|block)\.(\d+)", lambda match: f"model.layers.{depth + int(match[1])}", layer)


RULES = FileRules(
    check=_check,
    is_evident=_is_evident,
    may_be_a_variant=_may_be_a_variant,
    is_head_tensor=_is_head_tensor,
    num_layers=_num_modules,
)
