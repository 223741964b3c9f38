"""The checks of `graph-proposer check`, run before any weights load."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from graph_proposer.checkpoint.check import check, inspect
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.limits import PastLimit, check_counts
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import Problem, Report
from graph_proposer.checkpoint.source import Source
from graph_proposer.engine.callers import engine_args
from graph_proposer.errors import cause

logger = init_logger("vllm.graph_proposer")

_SCAN_BYTES = 256 * 2**20
_FORMATS_READ_FROM_FILES = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"
_WAY_THROUGH = 'To serve it as it is, set "check_checkpoint": false in speculator_options.'
_listeners: list[list[Report]] = []


@contextmanager
def start_up_reports() -> Iterator[list[Report]]:
    """For `graph-proposer check`. The list gets the report on each draft that vLLM configures meanwhile."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def check_at_start_up(spec: Any, *, refuse: bool) -> None:
    """Takes a configured `SpeculativeConfig`. Rewires a draft where that is safe, and refuses one that is wrong."""
    report = _report(spec)
    for reports in _listeners:
        reports.append(report)
    _act_on(report, refuse=refuse)
    for key, value in report.overrides.items():
        setattr(spec.draft_model_config.hf_config, key, value)
    topics = [topic for topic in ("aux_layers", "block", "sharing", "vocabulary") if topic in report.facts]
    summaries = [f"{topic.replace('_', ' ').capitalize()}: {report.facts[topic]['summary']}." for topic in topics]
    logger.info("Draft %r (%s). %s", spec.model, spec.method, " ".join(summaries))


def check_limits(spec: Any, *, refuse: bool) -> None:
    """Before vLLM reads the draft's config: transformers would build a list as long as any count in it."""
    report = Report(spec.target_model_config.model, spec.model)
    try:
        check_counts(spec.model, Source(spec.model, spec.revision, only_if_cached=True).config())
    except PastLimit as error:
        report.fault("unreadable", str(error), "Correct that in the checkpoint.")
    except (ValueError, OSError):  # vLLM may have another way to it
        return
    _act_on(report, refuse=refuse)


def _act_on(report: Report, *, refuse: bool) -> None:
    for problem in report.problems:
        if problem.severity == "warning":
            logger.warning("Draft %r: %s", report.head, problem)
        elif not (refuse and problem.stops_start_up):
            logger.warning("FAULT in the draft %r, which may not draft as it was trained to: %s", report.head, problem)
    if refuse and report.refusals:
        raise ValueError(f"{_refusal(report, report.refusals)}\n{_WAY_THROUGH}")
    report.waive_refusals()


def explain_wrong_method(spec: Any) -> str | None:
    """For a draft that vLLM failed to configure. Its own error names a missing class, and not the method to use."""
    target = spec.target_model_config
    head = Source(spec.model, spec.revision, only_if_cached=True)
    report = check(Source(target.model, target.revision, only_if_cached=True), head, spec.method)
    problems = [problem for problem in report.problems if problem.code == "wrong_method"]
    return _refusal(report, problems) if problems else None


def _refusal(report: Report, problems: list[Problem]) -> str:
    lines = [f"{problem.code}: {problem}" for problem in problems]
    return "\n".join([f"{report.head!r} cannot draft for {report.target!r}.", *lines])


def _report(spec: Any) -> Report:
    """How a head is wired must not hang on one request. So if parts of its files cannot be read, it gets them whole."""
    for downloads in (False, True):
        pair = _pair(spec, downloads=downloads)
        try:
            inspect(pair, scan_bytes=_SCAN_BYTES)
            return pair.report
        except Exception as error:  # the Hub's HTTP library has classes of its own
            message = f"Its weights could not be read: {cause(error)}"
    pair = _pair(spec, downloads=False)
    pair.head_files = None
    inspect(pair, scan_bytes=0)
    pair.report.fault("unreadable", message, "Check the network and the disk, or name a local copy.")
    return pair.report


def _pair(spec: Any, *, downloads: bool) -> Pair:
    target_model, draft_model = spec.target_model_config, spec.draft_model_config
    loading = spec.draft_load_config or engine_args()
    folder = getattr(loading, "download_dir", None)
    files = Source(draft_model.model, draft_model.revision, folder, only_if_cached=True, downloads=downloads)
    raw = None
    if files.is_local or not envs.VLLM_USE_MODELSCOPE:
        with suppress(ValueError, OSError):  # other storage, or another format of config
            raw = files.config()

    # vLLM's own values include --hf-overrides, and configs that only remote code can read.
    sizes = {"hidden_size": target_model.get_hidden_size(), "vocab_size": target_model.get_vocab_size()}
    target = Config.resolved(target_model.model, target_model.hf_config.to_dict(), {})
    target.values |= sizes | {"num_hidden_layers": target_model.get_total_num_hidden_layers()}
    if spec.method != "mtp":
        head = Config.resolved(spec.model, draft_model.hf_config.to_dict(), raw or {})
    elif draft_model.model == target_model.model or raw is None:  # vLLM rewrites an MTP draft's type and depth
        head = Config(spec.model, target.values)
    else:
        head = Config.resolved(spec.model, raw, raw)
        with suppress(ValueError):  # vLLM has taken it, if perhaps with a class of its own
            head = Config.parse(spec.model, raw)

    tokenizer = Source(target_model.tokenizer, target_model.tokenizer_revision, only_if_cached=True)
    pair = Pair(Report(target_model.model, spec.model, spec.method), target, head, files, tokenizer, has_a_class=True)
    pair.quantized, pair.k = bool(draft_model.quantization), spec.num_speculative_tokens
    pair.hf_overrides = target_model.hf_overrides
    load_format = getattr(loading, "load_format", "auto")
    if raw is None or draft_model.model_weights or load_format not in _FORMATS_READ_FROM_FILES:
        logger.info("The weights of the draft %r are not loaded from plain files, and are not checked.", spec.model)
        pair.head_files = None
    return pair
