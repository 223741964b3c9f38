"""Reads a VllmConfig into Settings."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.engine.control import can_drop_enforce_eager, reason_for_no_controls, shares_arms
from graph_proposer.engine.handover import drafts_in_lockstep, reason_in_settings
from graph_proposer.engine.head_steps import head_steps_of
from graph_proposer.engine.platforms import platform_class
from graph_proposer.reasons import NoGraphs, first_match
from graph_proposer.round.devices import resolve_backend
from graph_proposer.serving.options import Options
from graph_proposer.serving.settings import Settings


def read_settings(vllm_config: Any) -> Settings:
    spec, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    options = Options.parse(spec.speculator_options)
    backend = resolve_backend(options.backend, current_platform.device_type)
    return Settings(
        method=spec.method,
        stock_speculator=stock_config_class(spec).__name__.removesuffix("Config"),
        options=options,
        k=spec.num_speculative_tokens,
        head_steps=head_steps_of(spec),
        max_num_reqs=vllm_config.scheduler_config.max_num_seqs,
        schedule=_schedule(vllm_config),
        # vLLM drops a k by batch size for an MoE target under data parallelism.
        can_schedule=parallel.data_parallel_size == 1 or not vllm_config.model_config.is_moe,
        dtype=vllm_config.model_config.dtype,
        device_type=current_platform.device_type,
        backend=backend,
        hand_over=reason_in_settings(vllm_config) or platform_class().reason_in_settings(),
        no_graphs=_setting_without_graphs(vllm_config, backend),
        drafts_in_lockstep=drafts_in_lockstep(vllm_config),
        no_controls=reason_for_no_controls(vllm_config),
        shares_arms=shares_arms(vllm_config),
        can_drop_enforce_eager=backend != "eager" and can_drop_enforce_eager(vllm_config),
        async_scheduling=bool(vllm_config.scheduler_config.async_scheduling),
        steps_in_flight=vllm_config.max_concurrent_batches,
        has_kv_connector=vllm_config.kv_transfer_config is not None,
    )


def _schedule(vllm_config: Any) -> list[int]:
    spec, max_num_reqs = vllm_config.speculative_config, vllm_config.scheduler_config.max_num_seqs
    if ranges := spec.num_speculative_tokens_per_batch_size:
        return list(build_dynamic_sd_schedule_lookup(ranges, max_num_reqs, head_steps_of(spec)))
    return [head_steps_of(spec)] * (max_num_reqs + 1)


def _setting_without_graphs(vllm_config: Any, backend: str) -> NoGraphs | None:
    mode = vllm_config.compilation_config.cudagraph_mode
    has_mode = not platform_class().graph_rules(vllm_config).lacks_cudagraph_mode
    settings: dict[NoGraphs, object] = {
        NoGraphs.ENFORCE_EAGER: vllm_config.model_config.enforce_eager,
        NoGraphs.DRAFT_ENFORCE_EAGER: vllm_config.speculative_config.enforce_eager,
        NoGraphs.CUDAGRAPH_MODE: has_mode and mode == CUDAGraphMode.NONE,
        NoGraphs.EAGER_BACKEND: backend == "eager",
    }
    return first_match(settings)
