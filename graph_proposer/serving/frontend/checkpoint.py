"""The checks of `graph-proposer check`, run before any weights load."""

import sys
import traceback
from contextlib import suppress
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from graph_proposer.checkpoint.check import inspect
from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.report import Report, cause
from graph_proposer.checkpoint.source import Source

logger = init_logger("vllm.graph_proposer")

_SCAN_BYTES = 256 * 2**20
_PLAIN_LOAD_FORMATS = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor"


def check_at_start_up(spec: Any) -> None:
    """Takes a configured `SpeculativeConfig`, and refuses a draft that is sure to be wrong."""
    report = _report(spec, read_weights=True) or _report(spec, read_weights=False)
    if report is None:
        return
    for problem in report.problems:
        if problem.severity == "warning":
            logger.warning("Draft %r: %s", spec.model, problem)
        elif not problem.stops_start_up:
            logger.warning("FAULT in the draft %r, which may not draft as it was trained to: %s", spec.model, problem)
    if refusals := [str(problem) for problem in report.problems if problem.stops_start_up]:
        raise ValueError("\n".join([f"{spec.model!r} cannot draft for {report.target!r}.", *refusals]))
    topics = [topic for topic in ("aux_layers", "sharing", "vocabulary") if topic in report.facts]
    summaries = [f"{topic.replace('_', ' ').capitalize()}: {report.facts[topic]['summary']}." for topic in topics]
    logger.info("Draft %r (%s). %s", spec.model, spec.method, " ".join(summaries))


def _report(spec: Any, *, read_weights: bool) -> Report | None:
    report = Report(spec.target_model_config.model, spec.model, spec.method)
    try:
        pair, source = _pair(spec, report)
        inspect(pair, source if read_weights else None, scan_bytes=_SCAN_BYTES)
    except Exception as error:  # a checkpoint that we cannot inspect may still be one that vLLM can load
        part = "weights" if read_weights else "settings"
        logger.warning("The %s of the draft %r were not checked: %s", part, spec.model, cause(error))
        return None
    return report


def _pair(spec: Any, report: Report) -> tuple[Pair, Source | None]:
    target_model, draft_model = spec.target_model_config, spec.draft_model_config
    loading = spec.draft_load_config or _engine_args()
    download_dir = getattr(loading, "download_dir", None)
    source = Source(draft_model.model, draft_model.revision, download_dir, only_if_cached=True)
    raw = None
    if source.is_local or not envs.VLLM_USE_MODELSCOPE:
        with suppress(ValueError, OSError):  # other storage, or another format of config
            raw = source.json("config.json")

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
    if draft_model.quantization and not head.get("quantization_config"):
        head.values = head.values | {"quantization_config": {"quant_method": draft_model.quantization}}

    pair = Pair(report, target, head)
    if raw is None or draft_model.model_weights or getattr(loading, "load_format", "auto") not in _PLAIN_LOAD_FORMATS:
        logger.info("The weights of the draft %r are not loaded from plain files, and are not checked.", spec.model)
        return pair, None
    return pair, source


def _engine_args() -> Any:
    """vLLM builds the speculative config before the load config, so --load-format is known only to our caller."""
    from vllm.engine.arg_utils import EngineArgs

    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if isinstance(owner, EngineArgs)), None)
