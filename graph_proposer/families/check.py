"""Opens a draft's checkpoint, tells its family, and applies that family's rules. It does not need vLLM."""

import re
from collections.abc import Callable
from functools import partial

from graph_proposer import families
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Tensors, holds
from graph_proposer.checkpoint.limits import PastLimit
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Report
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.weights import Absent, Damaged, OutOfReach, Weights, open_weights
from graph_proposer.errors import cause
from graph_proposer.families import METHODS, PREFIX
from graph_proposer.families.family import Family, FileRules

_SCAN_BYTES = 4 * 2**30
# Some quantizers, Ascend's among them, describe their work outside config.json.
_ASCENDS_FILE = "quant_model_description.json"
_QUANTIZER_FILES = {_ASCENDS_FILE, "hf_quant_config.json", "quantize_config.json"}
_FROM_AN_ODD_CONFIG = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, re.error
CORRECT_THE_KEY = "Correct that key in the config.json of the checkpoint that is named."


def check(
    target: Source, head: Source | None = None, method: str | None = None, *, has_a_class: bool | None = None
) -> Report:
    """Without `head`, the head is inside the target. Otherwise only the config of the target is read."""
    report = Report(target.name, (head or target).name, method)
    try:
        if head is None and (verifier := _verifier(target)):
            head = target
            target = Source(verifier)
            report.target = verifier
        target_config = Config.parse(target.name, target.config())
        head_config = Config.parse(head.name, head.config()) if head else target_config
        if head is None or head.folder.samefile(target.folder):
            head = target
            head_config = target_config
            report.family = method or _methods(lambda rules: rules.is_head_tensor)[0]
        inspect(Pair(report, target_config, head_config, head, target, has_a_class=has_a_class), _SCAN_BYTES)
    except ConnectionError as error:
        report.add(Finding.UNREADABLE, str(error), "Check the network and HF_TOKEN, or name a local copy.")
    except (ValueError, OSError) as error:
        cure = "Name a folder or Hugging Face model with a sound config.json, or correct that file."
        report.add(Finding.UNREADABLE, str(error), cure)
        report.is_past_a_limit = isinstance(error, PastLimit)
    return report


def inspect(pair: Pair, scan_bytes: int) -> None:
    """Fills in `pair.report`. Raises only where another try may go otherwise, as when a file cannot be read."""
    report = pair.report
    try:
        _inspect(pair, scan_bytes)
    except PastLimit as error:
        report.is_past_a_limit = True
        report.add(Finding.UNREADABLE, str(error), CORRECT_THE_KEY)
    except _FROM_AN_ODD_CONFIG as error:  # vLLM may still load it, so what was found up to here counts
        if pair.is_known:
            report.add(Finding.ODD_SETTING if pair.has_a_class else Finding.UNREADABLE, str(error), CORRECT_THE_KEY)
        else:
            report.add(Finding.NOT_INSPECTED, cause(error), "Watch the acceptance rate when you first serve it.")
    report.keep_sure_refusals(is_known=pair.is_known, loads_these_files=pair.head_files is not None)


def _verifier(source: Source) -> str | None:
    """Returns the target that a head in the speculators format names."""
    value = source.config()
    for key in ("speculators_config", "verifier"):
        value = Config(source.name, value).section(key)
    return str(value["name_or_path"]) if value.get("name_or_path") else None


def _inspect(pair: Pair, scan_bytes: int) -> None:
    report, head = pair.report, pair.head
    if head.speculators_type and not _is_named_as_a_draft(head):
        message = f"graph-proposer does not serve a speculators checkpoint of type {head.speculators_type!r}."
        cure = 'Use a draft whose "speculators_model_type" is "eagle3", "dflash" or "dspark".'
        return report.add(Finding.UNSUPPORTED, message, cure)
    if head.name != pair.target.name and _is_swapped(pair.target, head):
        message = f"The target {pair.target.name!r} is itself a draft."
        cure = 'Swap the two: the model to serve comes first, and its draft is "model" in --speculative-config.'
        return report.add(Finding.WRONG_TARGET, message, cure)

    weights = _open(pair)
    evident = _evident_methods(pair)
    method = report.family = report.family or (evident or _methods(lambda rules: rules.is_likely(head)))[0]
    if evident and method not in evident:
        drafts = " or ".join(METHODS[name].draft for name in evident)
        methods = " or ".join(f'"{PREFIX}{name}"' for name in evident)
        message = f"The checkpoint is {drafts}, but the method is for {METHODS[method].draft}."
        return report.add(Finding.WRONG_METHOD, message, f'Set "method" to {methods}.')

    family = _family(method, head)
    pair.family_classes = family.architectures.keys()
    if head.speculators_type and not pair.has_a_class:  # at start-up, vLLM has converted the config
        head.values |= family.files.from_speculators(head)
    _describe_format(pair, weights, family.files.num_layers(head))
    family.files.check(pair)
    if pair.tensors:
        pair.check_finite(scan_bytes)


def _methods(matches: Callable[[FileRules], object]) -> list[str]:
    """Returns the methods of the families whose rules match, in the order of their rows."""
    return list(dict.fromkeys(row.method for row in families.FAMILIES if matches(row.load().files)))


def _family(method: str, head: Config) -> Family:
    """Of several families with one method, it takes the one that lists the head's class."""
    candidates = [row.load() for row in families.FAMILIES if row.method == method]
    return next((family for family in candidates if head.architecture in family.architectures), candidates[0])


def _is_named_as_a_draft(config: Config) -> bool:
    return bool(_methods(lambda rules: rules.is_named(config)))


def _is_swapped(target: Config, head: Config) -> bool:
    """Whether what was given as the target is plainly a draft."""
    as_written = Config(target.name, target.values, target.raw or target.values)
    if as_written.speculators_type or _is_named_as_a_draft(as_written):
        return True
    # The original EAGLE heads pass for a Llama of one layer.
    is_only_the_target_shallow = target.get("num_hidden_layers") == 1 and head.get("num_hidden_layers") != 1
    return is_only_the_target_shallow and not _is_named_as_a_draft(head)


def _evident_methods(pair: Pair) -> list[str]:
    """Returns the methods that the files prove the draft to be for. A whole model with an MTP head is for two."""
    head = pair.head
    tensors: Tensors = pair.tensors
    if pair.report.family:
        rules = METHODS[pair.report.family].load().files
        if rules.may_be_a_variant(pair):
            return []
        if rules.is_head_tensor and pair.is_read and pair.head_files:  # none of its tensors was opened
            tensors = open_weights(pair.head_files, download=False).tensors
    methods = _methods(lambda rules: rules.is_evident(head, tensors))
    is_whole_model = holds(tensors, "model.embed_tokens") or holds(tensors, "model.language_model.embed_tokens")
    return methods if is_whole_model and not _is_named_as_a_draft(head) else methods[:1]


def _open(pair: Pair) -> Weights | None:
    """Puts the head's tensors in `pair`, and what its files say of their quantization."""
    head = pair.head
    pair.is_quantized |= bool(head.get("quantization_config") or head.get("compression_config"))
    if pair.head_files is None or (weights := _read(pair, pair.head_files)) is None:
        return None
    pair.tensors = weights.tensors
    pair.is_read = True
    pair.is_quantized |= not _QUANTIZER_FILES.isdisjoint(pair.head_files.sizes)
    pair.is_quantized_for_ascend = _ASCENDS_FILE in pair.head_files.sizes
    return weights


def _read(pair: Pair, source: Source) -> Weights | None:
    report = pair.report
    try:
        if report.family and (is_head_tensor := METHODS[report.family].load().files.is_head_tensor):
            return open_weights(source, wanted=partial(is_head_tensor, pair.head), download=False)
        weights = open_weights(source, download=source.name != pair.target.name)
        if not weights.tensors:
            raise Damaged(f"The weights of {source.name!r} hold no tensors.")
        return weights
    except Damaged as error:
        cure = "Download or copy it again, or export its state_dict as safetensors."
        report.add(Finding.DAMAGED_FILE, str(error), cure)
    except Absent as error:
        cure = "Download the whole checkpoint, with `hf download` or `git lfs pull`."
        report.add(Finding.MISSING_FILE, str(error), cure)
    except OutOfReach as error:
        cure = "Check a local copy in safetensors, with Hugging Face's tensor names."
        report.add(Finding.NOT_INSPECTED, f"The weights were not read: {cause(error)}.", cure)
    return None


def _describe_format(pair: Pair, weights: Weights | None, num_layers: int) -> None:
    head = pair.head
    layout = "speculators" if head.speculators_type else "Hugging Face"
    container = weights.container if weights else None
    dtypes = sorted({tensor.dtype for name, tensor in pair.tensors.items() if name not in ("d2t", "t2d")})
    parts = [f"{layout} layout", repr(head.architecture), container or "weights not read", *dtypes]
    pair.report.fact(
        "format",
        ", ".join([*parts, "quantized"] if pair.is_quantized else parts),
        layout=layout,
        architecture=head.architecture,
        container=container,
        dtypes=dtypes,
        layers=num_layers,
        quantized=pair.is_quantized,
    )
