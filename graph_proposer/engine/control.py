"""What vLLM's configuration says about control rounds. It touches no device, so `check` asks it too."""

from typing import Any

from vllm.config import CUDAGraphMode

from graph_proposer.engine.handover import drafts_in_lockstep
from graph_proposer.engine.platforms import platform_class
from graph_proposer.reasons import NoControls, NoGraphs, first_match
from graph_proposer.serving.options import Options


def why_not_proven(vllm_config: Any) -> NoGraphs | NoControls | None:
    """Returns None if, under a hand-over, control rounds will prove stock's graphs."""
    heeds_enforce_eager = platform_class().graph_rules(vllm_config).heeds_enforce_eager
    if heeds_enforce_eager and vllm_config.speculative_config.enforce_eager:
        return _other_reason(vllm_config) or NoGraphs.DRAFT_ENFORCE_EAGER
    return _other_reason(vllm_config)


def can_drop_enforce_eager(vllm_config: Any) -> bool:
    """Whether it is set on the draft, nothing needs it, and the draft would have proven graphs without it."""
    if not vllm_config.speculative_config.enforce_eager or _other_reason(vllm_config):
        return False
    return not platform_class().graph_rules(vllm_config).needs_enforce_eager


def reason_for_no_controls(vllm_config: Any) -> NoControls | None:
    spec, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    transfer = vllm_config.kv_transfer_config
    return first_match(
        {
            NoControls.TURNED_OFF: not Options.parse(spec.speculator_options).control_rounds,
            NoControls.CHANGING_RANKS: parallel.enable_elastic_ep or parallel.enable_fault_tolerance,
            NoControls.NEEDS_GRAPHS: platform_class().graph_rules(vllm_config).needs_graphs,
            NoControls.ONLY_PREFILLS: (
                (transfer is not None and transfer.kv_role == "kv_producer")
                or spec.prefill_context_kv_only
                or getattr(spec, "prefill_skip_draft_verification", False)  # new in vLLM 0.36
            ),
        }
    )


def shares_arms(vllm_config: Any) -> bool:
    """Whether data-parallel ranks must take the same arm in each round, because their drafts share collectives."""
    parallel = vllm_config.parallel_config
    return parallel.data_parallel_size > 1 and (
        drafts_in_lockstep(vllm_config)
        # The draft then agrees on its own shape, and one rank that runs eagerly makes all do so.
        or vllm_config.speculative_config.target_parallel_config.prefill_context_parallel_size > 1
        or platform_class().graph_rules(vllm_config).ties_data_parallel_ranks
    )


def _other_reason(vllm_config: Any) -> NoGraphs | NoControls | None:
    """Returns any reason but `enforce_eager` on the draft alone."""
    mode = vllm_config.compilation_config.cudagraph_mode
    is_block_draft = vllm_config.speculative_config.speculator_config.projects_context_kv
    rows: dict[NoGraphs | NoControls, object] = {
        NoGraphs.ENFORCE_EAGER: vllm_config.model_config.enforce_eager,
        NoGraphs.CUDAGRAPH_MODE: mode == CUDAGraphMode.NONE,
        NoControls.NO_FULL_GRAPHS: is_block_draft and mode.decode_mode() != CUDAGraphMode.FULL,
    }
    return first_match(rows) or reason_for_no_controls(vllm_config)
