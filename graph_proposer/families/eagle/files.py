"""The files of a first-generation EAGLE head."""

import re
from collections.abc import Collection

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import FUSED, Settings, Tensors, holds
from graph_proposer.checkpoint.pair import BORROWED, Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.quantization import check_copied_quantization
from graph_proposer.checkpoint.trainers import check_rotation
from graph_proposer.checkpoint.values import is_zero
from graph_proposer.checkpoint.vocabulary import check_sharing, check_vocabulary
from graph_proposer.checkpoint.wording import some
from graph_proposer.families.draft_model.files import PLAIN_MODELS
from graph_proposer.families.family import FileRules

QKV = set(FUSED["qkv_proj"])
# The switches of Llama's layer, each with the projections that it gives a bias.
LLAMAS_BIASES = {"attention_bias": QKV | {"o_proj"}, "mlp_bias": {"gate_proj", "up_proj", "down_proj"}}
AS_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}


def check_prefixed_class(pair: Pair, prefix: str, known: Collection[str], usual: Settings | None) -> bool:
    """As `Pair.check_class`, for a method under which vLLM puts a prefix before the name of the architecture."""
    name = pair.head.architecture
    name = name if name.startswith(prefix) or name.endswith(prefix) else prefix + name
    if pair.has_a_class is None and name.removeprefix(prefix) in PLAIN_MODELS:
        pair.has_a_class = None if name in known or name in pair.family_classes else False
    return pair.check_class(name, known, usual)


def announce_biases(pair: Pair, switches: dict[str, set[str]]) -> None:
    """transformers writes these switches as false whether or not the trainer reads them. A trained bias is proof."""
    biases = _biases(pair)
    for key, layers in switches.items():
        if not pair.head.get(key) and layers <= biases.keys() and not all(is_zero(biases[layer]) for layer in layers):
            pair.override(Finding.TENSORS_MADE_GOOD, f"The head has biases in {some(sorted(layers))}", key, True)


def _biases(pair: Pair) -> Tensors:
    """Returns a bias of each kind of projection that has one."""
    return {name.split(".")[-2]: x for name, x in pair.tensors.items() if name.endswith("_proj.bias")}


def _check(pair: Pair) -> None:
    head = pair.head
    if check_prefixed_class(pair, "Eagle", known=(), usual=AS_LLAMA if holds(pair.tensors, "fc") else None):
        pair.check_activation()
        _check_biases(pair)
        check_rotation(pair)
        check_copied_quantization(pair)
    pair.check_width(head.hidden_size)
    check_sharing(pair, head.vocab_size)
    check_vocabulary(pair, head.vocab_size)
    pair.describe_rope()
    pair.check_rope_base()
    pair.describe_memory(pair.tensors, head.num_layers)
    # vLLM drops the bias of fc, and engine/loading/fc_bias.py puts it back.
    tensors = {name: tensor for name, tensor in pair.tensors.items() if name != "fc.bias"}
    pair.take_inventory(tensors, optional=BORROWED, guesses=pair.flipped("bias", *LLAMAS_BIASES))


def _check_biases(pair: Pair) -> None:
    """vLLM reads "bias" as "attention_bias". The original code means the bias of fc by it."""
    biased = _biases(pair).keys()
    if pair.head.get("bias") and "fc.bias" in pair.tensors and "o_proj" not in biased:
        evidence = 'vLLM takes "bias" for attention, and this head for fc'
        pair.override(Finding.SETTING_MADE_GOOD, evidence, "bias", False)
    switches = dict(LLAMAS_BIASES)
    if pair.head.get("bias"):
        del switches["attention_bias"]
    if "o_proj" not in biased:
        switches["qkv_bias"] = QKV
    announce_biases(pair, switches)


def _is_likely(head: Config) -> bool:
    return "Eagle" in head.written_names or head.get("num_hidden_layers") == 1


RULES = FileRules(
    check=_check,
    is_evident=lambda head, tensors: holds(tensors, "fc"),
    is_named=lambda head: bool(re.search(r"Eagle\w*ForCausalLM", head.written_names)),
    is_likely=_is_likely,
)
