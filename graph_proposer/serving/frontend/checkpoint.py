"""The checks of `graph-proposer check`, run before any weights load."""

import sys
import traceback
from contextlib import suppress
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from graph_proposer.checkpoint.check import check, inspect
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.limits import check_counts
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import Problem, Report, cause
from graph_proposer.checkpoint.source import Source

logger = init_logger("vllm.graph_proposer")

_SCAN_BYTES = 256 * 2**20
_FORMATS_READ_FROM_FILES = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor"
_WAY_THROUGH = 'To serve it as it is, set "check_checkpoint": false in speculator_options.'


def check_at_start_up(spec: Any, *, refuse: bool) -> None:
    """Takes a configured `SpeculativeConfig`. Rewires a draft where that is safe, and refuses one that is wrong."""
    report = _report(spec, read_weights=True) or _report(spec, read_weights=False)
    if report is None:
        return
    refusals = [problem for problem in report.problems if problem.stops_start_up and refuse]
    for problem in report.problems:
        if problem.severity == "warning":
            logger.warning("Draft %r: %s", spec.model, problem)
        elif problem not in refusals:
            logger.warning("FAULT in the draft %r, which may not draft as it was trained to: %s", spec.model, problem)
    if refusals:
        raise ValueError(f"{_refusal(report, refusals)}\n{_WAY_THROUGH}")
    for key, value in report.overrides.items():
        setattr(spec.draft_model_config.hf_config, key, value)
    topics = [topic for topic in ("aux_layers", "block", "sharing", "vocabulary") if topic in report.facts]
    summaries = [f"{topic.replace('_', ' ').capitalize()}: {report.facts[topic]['summary']}." for topic in topics]
    logger.info("Draft %r (%s). %s", spec.model, spec.method, " ".join(summaries))


def check_limits(spec: Any) -> None:
    """Before vLLM reads the draft's config: transformers would build a list as long as any count in it."""
    try:
        raw = Source(spec.model, spec.revision, only_if_cached=True).config()
    except (ValueError, OSError):  # vLLM may have another way to it
        return
    check_counts(spec.model, raw)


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


def _report(spec: Any, *, read_weights: bool) -> Report | None:
    try:
        pair = _pair(spec, read_weights=read_weights)
        inspect(pair, scan_bytes=_SCAN_BYTES)
    except Exception as error:  # a checkpoint that we cannot inspect may still be one that vLLM can load
        part = "weights" if read_weights else "settings"
        logger.warning("The %s of the draft %r were not checked: %s", part, spec.model, cause(error))
        return None
    return pair.report


def _pair(spec: Any, *, read_weights: bool) -> Pair:
    target_model, draft_model = spec.target_model_config, spec.draft_model_config
    loading = spec.draft_load_config or _engine_args()
    files = Source(draft_model.model, draft_model.revision, getattr(loading, "download_dir", None), only_if_cached=True)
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
        head = Config.parse(spec.model, raw)

    load_format = getattr(loading, "load_format", "auto")
    if read_weights and (raw is None or draft_model.model_weights or load_format not in _FORMATS_READ_FROM_FILES):
        logger.info("The weights of the draft %r are not loaded from plain files, and are not checked.", spec.model)
        read_weights = False
    tokenizer = Source(target_model.tokenizer, target_model.tokenizer_revision, only_if_cached=True)
    report = Report(target_model.model, spec.model, spec.method)
    return Pair(
        report, target, head, files if read_weights else None, tokenizer, quantized=bool(draft_model.quantization)
    )


def _engine_args() -> Any:
    """The only way to --load-format and --download-dir, without which we would judge files that are never loaded.

    vLLM builds the speculative config before the load config, and shows a speculator's config class neither that nor
    the `VllmConfig`. A worker sees both, but by then every process has its own copy of the config that we override.
    """
    from vllm.engine.arg_utils import EngineArgs

    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if isinstance(owner, EngineArgs)), None)
