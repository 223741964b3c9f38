"""Open a head, tell its family, and run that family's checks."""

import re
from functools import partial
from pkgutil import resolve_name

from graph_proposer.checkpoint import mtp
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.family import block_family, evident_families, is_swapped, likely_family, may_be_mtp
from graph_proposer.checkpoint.limits import PastLimit
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import Report
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.values import check_finite
from graph_proposer.checkpoint.weights import Absent, Damaged, OutOfReach, Weights, open_weights
from graph_proposer.errors import cause
from graph_proposer.methods import METHODS, PREFIX

_SCAN_BYTES = 4 * 2**30
# Some quantizers, Ascend's among them, describe their work outside config.json.
_ASCENDS_FILE = "quant_model_description.json"
_QUANTIZER_FILES = {_ASCENDS_FILE, "hf_quant_config.json", "quantize_config.json"}
_IN_SETTINGS = "unsupported", "ignored_setting", "ambiguous_setting", "aux_order"  # faults that no weights could cure
_FROM_AN_ODD_CONFIG = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, re.error


def check(target: Source, head: Source | None = None, family: str | None = None) -> Report:
    """Of the target only the config is read, except for MTP. Without `head`, that is inside the target."""
    report = Report(target.name, (head or target).name, family)
    try:
        if head is None and (verifier := _verifier(target)):
            target, head, report.target = Source(verifier), target, verifier
        target_config = Config.parse(target.name, target.config())
        head_config = Config.parse(head.name, head.config()) if head else target_config
        if head is None or head.folder.samefile(target.folder):
            head, head_config, report.family = target, target_config, family or "mtp"
        inspect(Pair(report, target_config, head_config, head, target), scan_bytes=_SCAN_BYTES)
    except ConnectionError as error:
        report.fault("unreadable", str(error), "Check the network and your token, or name a local copy.")
    except (ValueError, OSError) as error:
        cure = "Name a folder or Hugging Face model with a sound config.json, or correct that file."
        report.fault("unreadable", str(error), cure)
        report.is_past_a_limit = isinstance(error, PastLimit)
    return report


def _verifier(source: Source) -> str | None:
    """The target that a head in the speculators format names."""
    value = source.config()
    for key in ("speculators_config", "verifier"):
        value = Config(source.name, value).section(key)
    return str(value["name_or_path"]) if value.get("name_or_path") else None


def inspect(pair: Pair, *, scan_bytes: int) -> None:
    """Fills in `pair.report`. Raises only where another try may go otherwise, as when a file cannot be read."""
    report = pair.report
    try:
        _inspect(pair, scan_bytes)
    except _FROM_AN_ODD_CONFIG as error:  # vLLM may still load it, so what was found up to here counts
        if not pair.is_known and not isinstance(error, PastLimit):
            report.warn("not_inspected", cause(error), "Watch the acceptance rate when you first serve it.")
        else:
            report.is_past_a_limit = isinstance(error, PastLimit)
            stops = report.is_past_a_limit or not pair.has_a_class
            report.fault("unreadable", str(error), "Correct that in the checkpoint.", stops_start_up=stops)

    for problem in report.problems:
        is_certain = problem.code in ("wrong_method", "wrong_target", "unreadable", "missing_setting")
        is_certain |= problem.code == "wrong_width" and report.family == "eagle3"  # whichever class loads the head
        if not pair.is_known:  # our rules may not be the ones that apply
            problem.stops_start_up &= is_certain or problem.code == "unlisted_layers"
        elif pair.head_files is None:
            problem.stops_start_up &= is_certain or problem.code in _IN_SETTINGS


def _inspect(pair: Pair, scan_bytes: int) -> None:
    report, head, files = pair.report, pair.head, pair.head_files
    if (algorithm := head.raw.get("speculators_model_type", "eagle3")) != "eagle3" and not block_family(head):
        message = f"This is a speculators checkpoint of type {algorithm!r}, which graph-proposer does not serve."
        return report.fault("unsupported", message, "Use an EAGLE-3, DFlash or DSpark draft.")

    if head.name != pair.target.name and is_swapped(pair.target, head):
        message = f"The target {pair.target.name!r} is itself a draft."
        return report.fault(
            "wrong_target", message, "Swap the two: the model to serve comes first, and then its draft."
        )

    weights = _open(pair, files) if files else None
    pair.tensors, pair.is_read = weights.tensors if weights else {}, weights is not None
    described = _QUANTIZER_FILES.intersection(files.sizes if files and weights else ())
    pair.quantized |= bool(described or head.get("quantization_config") or head.get("compression_config"))
    pair.is_quantized_for_ascend = _ASCENDS_FILE in described

    evident = _families(pair)
    family = report.family = report.family or (evident[0] if evident else likely_family(head))
    if evident and family not in evident:
        drafts, methods = [METHODS[name].draft for name in evident], [f'"{PREFIX}{name}"' for name in evident]
        message = f"The checkpoint is {' or '.join(drafts)}, but the method is for {METHODS[family].draft}."
        return report.fault("wrong_method", message, f'Set "method" to {" or ".join(methods)}.')
    _describe_format(pair, weights)
    resolve_name(METHODS[family].check)(pair)
    if pair.tensors:
        check_finite(report, pair.tensors, scan_bytes)


def _open(pair: Pair, source: Source) -> Weights | None:
    report = pair.report
    try:
        if report.family == "mtp":
            return open_weights(source, wanted=partial(mtp.is_head_tensor, pair.head), download=False)
        weights = open_weights(source, download=source.name != pair.target.name)
        if not weights.tensors:
            raise Damaged(f"The weights of {source.name!r} hold no tensors.")
        return weights
    except Damaged as error:
        report.fault("damaged_file", str(error), "Download or copy it again, or export its state_dict as safetensors.")
    except Absent as error:  # vLLM says so itself, unless it has another way to the weights
        cure = "Download the whole checkpoint, with `hf download` or `git lfs pull`."
        report.fault("missing_file", str(error), cure, stops_start_up=False)
    except OutOfReach as error:
        cure = "Check a local copy in safetensors, with Hugging Face's tensor names."
        report.warn("not_inspected", f"The weights were not read: {cause(error)}.", cure)
    return None


def _families(pair: Pair) -> list[str]:
    head, tensors = pair.head, pair.tensors
    if pair.report.family in ("dflash", "dspark") and not block_family(head):
        # vLLM has many such drafts, some of them inside their target. Only an EAGLE head is plainly none.
        return evident_families(head, tensors) if "Eagle" in str(head.raw.get("architectures")) else []
    if pair.report.family == "mtp":  # for which only the MTP tensors were opened
        if tensors or head.name == pair.target.name or may_be_mtp(head):
            return []
        if pair.is_read and pair.head_files:
            tensors = open_weights(pair.head_files, download=False).tensors
    return evident_families(head, tensors) if tensors or head.raw else []


def _describe_format(pair: Pair, weights: Weights | None) -> None:
    head = pair.head
    layout = "speculators" if "speculators_model_type" in head.raw else "Hugging Face"
    container = weights.container if weights else None
    dtypes = sorted({tensor.dtype for name, tensor in pair.tensors.items() if name not in ("d2t", "t2d")})
    layers = mtp.num_modules(head) if pair.report.family == "mtp" else head.num_layers
    parts = [f"{layout} layout", repr(head.architecture), container or "weights not read", *dtypes]
    pair.report.fact(
        "format",
        ", ".join([*parts, "quantized"] if pair.quantized else parts),
        layout=layout, architecture=head.architecture, container=container, dtypes=dtypes, layers=layers,
        quantized=pair.quantized,
    )  # fmt: skip
