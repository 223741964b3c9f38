"""The front end's part in the check at start-up: all that the files show without vLLM's module for the draft."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import currentframe
from typing import Any

from vllm import ModelRegistry, envs
from vllm.logger import init_logger

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import holds
from graph_proposer.checkpoint.limits import PastLimit, check_counts
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Problem, Report
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.weights import open_weights
from graph_proposer.engine.head_steps import head_steps_of
from graph_proposer.engine.patches import Patch
from graph_proposer.errors import cause
from graph_proposer.families import METHODS
from graph_proposer.families.check import CORRECT_THE_KEY, check, inspect

logger = init_logger("vllm.graph_proposer")

_SCAN_BYTES = 256 * 2**20
_FORMATS_READ_FROM_FILES = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"
_WAY_THROUGH = 'To serve it as it is, set "check_checkpoint": false in speculator_options.'
_listeners: list[list[Report]] = []


@contextmanager
def start_up_reports() -> Iterator[list[Report]]:
    """Gives `graph-proposer check` a list, which gets the report on each draft that vLLM configures meanwhile."""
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
    act_on(report, refuse=refuse)
    for key, value in report.overrides.items():
        setattr(spec.draft_model_config.hf_config, key, value)
    Patch.DRAFT_INVENTORY.set(report.inventory, spec.draft_model_config)
    Patch.DRAFT_OWN_LAYERS.set(_layers_behind_dummy_weights(spec), spec.draft_model_config)
    topics = [topic for topic in ("aux_layers", "block", "sharing", "vocabulary") if topic in report.facts]
    summaries = [f"{topic.replace('_', ' ').capitalize()}: {report.facts[topic]['summary']}." for topic in topics]
    logger.info("Draft %r (%s). %s", spec.model, spec.method, " ".join(summaries))


def check_limits(spec: Any, *, refuse: bool) -> None:
    """Call it before vLLM reads the draft's config, since transformers builds a list as long as any count in it."""
    report = Report(spec.target_model_config.model, spec.model)
    try:
        check_counts(spec.model, Source(spec.model, spec.revision, only_if_cached=True).config())
    except PastLimit as error:
        report.add(Finding.UNREADABLE, str(error), CORRECT_THE_KEY)
    except (ValueError, OSError):  # vLLM may have another way to it
        return
    act_on(report, refuse=refuse)


def act_on(report: Report, *, refuse: bool) -> None:
    """Logs the problems, and raises for those that stop start-up unless `refuse` is false."""
    for problem in report.problems:
        if problem.severity == "warning":
            logger.warning("Draft %r: %s", report.head, problem)
        elif not (refuse and problem.stops_start_up):
            logger.warning("FAULT in the draft %r, which may not draft as it was trained to: %s", report.head, problem)
    if refuse and report.refusals:
        raise ValueError(f"{_refusal(report, report.refusals)}\n{_WAY_THROUGH}")
    report.waive_refusals()


def explain_failure(spec: Any) -> str | None:
    """Says why vLLM failed to configure a draft, if the files show it. vLLM's own error only names a missing class."""
    target = Source(spec.target_model_config.model, spec.target_model_config.revision, only_if_cached=True)
    head = Source(spec.model, spec.revision, only_if_cached=True)
    report = check(target, head, spec.method, has_a_class=_has_a_class(spec, head))
    report.problems = [
        problem for problem in report.problems if problem.code in ("wrong_method", "unknown_architecture")
    ]
    if not report.problems:
        return None
    for reports in _listeners:
        reports.append(report)
    return _refusal(report, report.problems)


def _has_a_class(spec: Any, head: Source) -> bool | None:
    with suppress(ValueError, OSError):
        configured = spec.draft_model_config  # None if vLLM failed before it put the method's prefix on the name
        name = (
            configured.hf_config.architectures[0] if configured else Config.parse(head.name, head.config()).architecture
        )
        return None if name in ModelRegistry.get_supported_archs() else False
    return None


def _refusal(report: Report, problems: list[Problem]) -> str:
    lines = [f"{problem.code}: {problem}" for problem in problems]
    return "\n".join([f"{report.head!r} cannot draft for {report.target!r}.", *lines])


def _report(spec: Any) -> Report:
    """Downloads whole files if parts cannot be read, so that one failed request cannot change how a head is wired."""
    for downloads in (False, True):
        pair = _pair(spec, downloads=downloads)
        try:
            inspect(pair, _SCAN_BYTES)
            return pair.report
        except Exception as error:  # the Hub's HTTP library has classes of its own
            message = f"Its weights could not be read: {cause(error)}"
    pair = _pair(spec, downloads=False)
    pair.head_files = None
    inspect(pair, scan_bytes=0)
    pair.report.add(Finding.UNREADABLE, message, "Check the network and the disk, or name a local copy.")
    return pair.report


def _layers_behind_dummy_weights(spec: Any) -> list[str]:
    """Returns those of embed_tokens and lm_head that the head's files hold, although dummy weights will load."""
    if _load_format(spec) != "dummy" or METHODS[spec.method].load().files.is_head_tensor:
        return []
    try:
        tensors = open_weights(_draft_files(spec, downloads=False), download=False).tensors
    except (ValueError, OSError):  # with dummy weights a config is enough
        return []
    return [layer for layer in ("embed_tokens", "lm_head") if holds(tensors, layer)]


def _engine_args() -> Any:
    """Reads the call stack. Without --load-format and --download-dir, we would judge files that are never loaded.

    vLLM builds the speculative config before the load config, and shows a speculator's config class neither that nor
    the `VllmConfig`. A worker sees both, but by then every process has its own copy of the config that we override.
    """
    engine_args_class = Patch.ENGINE_ARGS.get()
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(currentframe()))
    return next((owner for owner in owners if isinstance(owner, engine_args_class)), None)


def _load_format(spec: Any) -> str:
    return str(getattr(spec.draft_load_config or _engine_args(), "load_format", "auto"))


def _draft_files(spec: Any, *, downloads: bool) -> Source:
    draft = spec.draft_model_config
    download_dir = getattr(spec.draft_load_config or _engine_args(), "download_dir", None)
    return Source(draft.model, draft.revision, download_dir, only_if_cached=True, downloads=downloads)


def _pair(spec: Any, *, downloads: bool) -> Pair:
    target_model, draft_model = spec.target_model_config, spec.draft_model_config
    files = _draft_files(spec, downloads=downloads)
    raw = None
    if files.is_local or not envs.VLLM_USE_MODELSCOPE:
        with suppress(ValueError, OSError):  # other storage, or another format of config
            raw = files.config()

    # vLLM's own values include --hf-overrides, and configs that only remote code can read.
    sizes = {"hidden_size": target_model.get_hidden_size(), "vocab_size": target_model.get_vocab_size()}
    target = Config.resolved(target_model.model, target_model.hf_config.to_dict(), {})
    target.values |= sizes | {"num_hidden_layers": target_model.get_total_num_hidden_layers()}
    if not METHODS[spec.method].load().files.is_head_tensor:
        head = Config.resolved(spec.model, draft_model.hf_config.to_dict(), raw or {})
    elif draft_model.model == target_model.model or raw is None:  # vLLM rewrites an MTP draft's type and depth
        head = Config(spec.model, target.values)
    else:
        head = Config.resolved(spec.model, raw, raw)
        with suppress(ValueError):  # vLLM has taken it, if perhaps with a class of its own
            head = Config.parse(spec.model, raw)

    tokenizer = Source(target_model.tokenizer, target_model.tokenizer_revision, only_if_cached=True)
    pair = Pair(Report(target_model.model, spec.model, spec.method), target, head, files, tokenizer, has_a_class=True)
    pair.is_quantized = bool(draft_model.quantization)
    pair.k = head_steps_of(spec)
    pair.hf_overrides = target_model.hf_overrides
    if raw is None or draft_model.model_weights or _load_format(spec) not in _FORMATS_READ_FROM_FILES:
        logger.info("The weights of the draft %r are not loaded from plain files, and are not checked.", spec.model)
        pair.head_files = None
    return pair
