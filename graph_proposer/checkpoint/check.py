"""Open a head, tell its family, and run that family's checks."""

from functools import partial

from graph_proposer.checkpoint import mtp
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.draft_model import check_draft_model
from graph_proposer.checkpoint.eagle import check_eagle1, check_eagle3, publisher
from graph_proposer.checkpoint.layout import holds
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import Report, cause
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.values import check_finite
from graph_proposer.checkpoint.weights import Absent, Damaged, OutOfReach, Weights, open_weights

_SCAN_BYTES = 4 * 2**30
# Some quantizers, Ascend's among them, describe their work outside config.json.
_QUANTIZER_FILES = {"quant_model_description.json", "hf_quant_config.json", "quantize_config.json"}


def check(target: str, head: str | None = None, family: str | None = None) -> Report:
    """`target` and `head` are folders or Hugging Face names. Of the target only the config is read, except for MTP."""
    report = Report(target, target if head is None else head, family)
    target_source = Source(target)
    source = Source(report.head)
    try:
        target_config = Config.parse(target, target_source.json("config.json"))
        if source.folder.samefile(target_source.folder):
            source, head_config, report.family = target_source, target_config, family or "mtp"
        else:
            head_config = Config.parse(source.name, source.json("config.json"))
        inspect(Pair(report, target_config, head_config), source, scan_bytes=_SCAN_BYTES)
    except ConnectionError as error:
        report.fault("unreadable", str(error), "Check the network and your token, or name a local copy.")
    except (ValueError, OSError) as error:
        cure = "Name a folder or Hugging Face model with a sound config.json, or correct that file."
        report.fault("unreadable", str(error), cure)
    return report


def inspect(pair: Pair, source: Source | None, *, scan_bytes: int) -> None:
    """Fills in `pair.report`. Without a source only the configs are compared."""
    report, head = pair.report, pair.head
    if (algorithm := head.raw.get("speculators_model_type", "eagle3")) != "eagle3":
        message = f"This is a speculators checkpoint of type {algorithm!r}, which graph-proposer does not serve."
        return report.fault("unsupported", message, "Use an EAGLE-3 head.")

    weights = _open(pair, source) if source else None
    pair.tensors = weights.tensors if weights else {}
    is_described = bool(source and weights and _QUANTIZER_FILES.intersection(source.file_names))
    pair.quantized = is_described or bool(head.get("quantization_config") or head.get("compression_config"))

    evident = _evident_family(pair)
    family = report.family = report.family or evident or _likely_family(head)
    if evident and evident != family:
        message = f"The checkpoint has the tensors of the {evident} family, but the method is for {family}."
        return report.fault("wrong_method", message, f'Set "method" to "graph_{evident}".')
    _describe_format(pair, weights)
    if family == "mtp":
        mtp.check_mtp(pair, is_read=weights is not None)
    else:
        {"eagle3": check_eagle3, "eagle": check_eagle1, "draft_model": check_draft_model}[family](pair)
    if pair.tensors:
        check_finite(report, pair.tensors, scan_bytes)

    if not pair.is_known or source is None:  # our rules may not be the ones that apply
        for problem in report.problems:
            problem.stops_start_up &= problem.code == "wrong_width" and family == "eagle3"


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


def _evident_family(pair: Pair) -> str | None:
    if pair.report.family == "mtp":
        return None
    names = pair.tensors.keys()
    if any(name == "d2t" or "midlayer." in name or "layers.0.hidden_norm" in name for name in names):
        return "eagle3"
    if holds(pair.tensors, "model.embed_tokens") and not holds(pair.tensors, "model.fc"):
        return "draft_model"
    # An EAGLE-3 head that lost its telling tensors is told by its config.
    return "eagle" if holds(pair.tensors, "fc") and _likely_family(pair.head) != "eagle3" else None


def _likely_family(head: Config) -> str:
    if "Eagle3" in head.architecture or "draft_vocab_size" in head.raw:
        return "eagle3"
    return "eagle" if head.architecture.startswith("Eagle") or head.get("num_hidden_layers") == 1 else "draft_model"


def _describe_format(pair: Pair, weights: Weights | None) -> None:
    head, family = pair.head, pair.report.family
    style = "Hugging Face" if family == "draft_model" else "original"
    if family == "mtp":
        style = mtp.style_name(head)
    elif family == "eagle3":
        style = publisher(head, list(pair.tensors))
    container = weights.container if weights else None
    dtypes = sorted({tensor.dtype for name, tensor in pair.tensors.items() if name not in ("d2t", "t2d")})
    layers = mtp.num_modules(head) if family == "mtp" else head.num_layers
    parts = [f"{style} layout", repr(head.architecture), container or "weights not read", *dtypes]
    pair.report.fact(
        "format",
        ", ".join([*parts, "quantized"] if pair.quantized else parts),
        layout=style, architecture=head.architecture, container=container, dtypes=dtypes, layers=layers,
        quantized=pair.quantized,
    )  # fmt: skip
