"""What the workers will do with a draft, for `graph-proposer check`. It loads no weights."""

from copy import copy
from typing import Any

from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.model_executor.models.utils import get_draft_quant_config
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype

from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Report
from graph_proposer.engine.control import why_not_proven
from graph_proposer.engine.draft.layers import TRANSFORMERS_WRAPPER
from graph_proposer.engine.draft.module import architecture_of
from graph_proposer.engine.draft.shortlist import listed_ids
from graph_proposer.engine.handover import reason_in_draft
from graph_proposer.engine.meta.build import CannotBuild, draft_on_meta
from graph_proposer.engine.meta.judge import judge_tensors
from graph_proposer.engine.settings import read_settings
from graph_proposer.families import PREFIX, architecture_named
from graph_proposer.reasons import HandOver
from graph_proposer.serving.options import Options
from graph_proposer.serving.settings import Settings


def would_start(vllm_config: Any, report: Report) -> bool:
    """Adds to `report` the faults that only the workers find, and who will draft."""
    spec = vllm_config.speculative_config
    target = get_model_architecture(vllm_config.model_config)[0]
    if spec.uses_aux_hidden_states and not supports_eagle3(target):
        message = f"vLLM's {target.__name__} cannot hand out the auxiliary states that this draft reads."
        cure = f'Use a draft that needs none, as with "method" set to "{PREFIX}eagle" or "{PREFIX}draft_model".'
        report.add(Finding.UNSUPPORTED_TARGET, message, cure)
        return False
    get_draft_quant_config(vllm_config)  # raises if it is malformed
    if report.inventory:
        judge_tensors(vllm_config, report.inventory, report)

    if spec.custom_method is None:
        report.leave_to_stock()
        if report.ok:
            _say_who_drafts(report, spec, reason=f'a method without "{PREFIX}"')
        return report.ok
    options = Options.parse(spec.speculator_options)
    if not options.check_checkpoint:
        report.waive_refusals()
    listed = listed_ids(options.shortlist, vllm_config)
    if listed and report.draft_tokens is not None and report.draft_tokens.isdisjoint(listed):
        message = "speculator_options.shortlist cannot be used: none of its tokens is in the head's own vocabulary."
        report.add(Finding.EMPTY_SHORTLIST, message, 'Remove "shortlist", or build the list from other texts.')
    if not report.refusals:
        _apply_hand_over_rules(_as_a_worker_has_it(vllm_config), report)
    return not report.refusals


def _apply_hand_over_rules(vllm_config: Any, report: Report) -> None:
    settings = read_settings(vllm_config)
    try:
        hand_over = settings.hand_over or _reason_in_module(vllm_config)
    except CannotBuild as error:
        message = f"Who will draft is not known, since vLLM cannot build the draft without a device: {error}"
        return report.add(Finding.NOT_INSPECTED, message, "The server's log will say.")
    reason = settings.label_of(hand_over) if hand_over else None
    if reason and settings.options.strict:
        message = f"graph-proposer does not serve {reason}, and speculator_options.strict is set."
        return report.add(Finding.STRICT, message, 'Set "strict" to false, and vLLM\'s stock speculator drafts.')
    ours = f"in graph-proposer's graph, on {settings.backend}"
    if settings.no_graphs:
        ours = f"by graph-proposer's round, but with no graphs because of {settings.no_graphs.label}"
    _say_who_drafts(report, vllm_config.speculative_config, reason, ours)
    _say_if_graphs_are_proven(report, vllm_config, settings, is_handed_over=hand_over is not None)


def _say_if_graphs_are_proven(report: Report, vllm_config: Any, settings: Settings, *, is_handed_over: bool) -> None:
    why_not = why_not_proven(vllm_config) if is_handed_over else settings.no_graphs
    if why_not:
        advice = ", which you can drop" if settings.can_drop_enforce_eager else ""
        report.fact("graphs", f"not proven, because of {why_not.label}{advice}", proven=False, reason=why_not.label)
    else:
        how = "on live traffic, by control rounds" if is_handed_over else "at start-up, by the self-check"
        report.fact("graphs", f"will be proven {how}", proven=True, reason=None)


def _say_who_drafts(report: Report, spec: Any, reason: str | None, ours: str = "") -> None:
    """With a `reason` stock drafts. Without one, `ours` says how our round will run."""
    summary = f"by vLLM's stock speculator, because graph-proposer does not serve {reason}" if reason else ours
    k = spec.num_speculative_tokens
    report.fact("served", f"{summary} (k = {k})", by="stock" if reason else "graph", reason=reason, k=k)


def _as_a_worker_has_it(vllm_config: Any) -> Any:
    """vLLM makes each data-parallel rank of a dense target an engine of its own."""
    config = copy(vllm_config)
    if config.parallel_config.data_parallel_size > 1 and not config.model_config.is_moe:
        config.parallel_config = copy(config.parallel_config)
        config.parallel_config.reconfigure_for_independent_dp_rank()
    return config


def _reason_in_module(vllm_config: Any) -> HandOver | None:
    spec = vllm_config.speculative_config
    name = get_model_architecture(spec.draft_model_config)[0].__name__
    if name != TRANSFORMERS_WRAPPER and architecture_named(name) is None:
        return HandOver.ARCHITECTURE
    with draft_on_meta(vllm_config) as model:
        if architecture_of(model) is None:
            return HandOver.ARCHITECTURE
        layers: list[Any] = [module for module in model.modules() if hasattr(module, "self_attn")]
        cache_dtype = spec.kv_cache_dtype or vllm_config.cache_config.cache_dtype
        for layer in layers:  # they were built for a plain cache
            attention = layer.self_attn.attn
            attention.kv_cache_dtype = cache_dtype
            attention.kv_cache_torch_dtype = kv_cache_dtype_str_to_dtype(cache_dtype, vllm_config.model_config)
        return reason_in_draft(model, layers, vllm_config)
