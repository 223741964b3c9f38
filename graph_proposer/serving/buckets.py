"""Which graphs vLLM's settings ask for: whether any, of what batch sizes, and with how many steps."""

from collections.abc import Sequence
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from graph_proposer.capture.buckets import fit_buckets, thin_buckets
from graph_proposer.serving.route import with_gaps_filled

logger = init_logger("vllm.graph_proposer")


def setting_without_graphs(vllm_config: Any, backend: str) -> str | None:
    settings = {
        "enforce_eager": vllm_config.model_config.enforce_eager,
        "enforce_eager in --speculative-config": vllm_config.speculative_config.enforce_eager,
        "cudagraph_mode NONE": vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE,
        "the eager backend": backend == "eager",
    }
    return next((setting for setting, is_set in settings.items() if is_set), None)


def default_buckets(vllm_config: Any, limit: int | None, stock_buckets: Sequence[int]) -> list[int]:
    # Under PIECEWISE vLLM may resolve no decode sizes, and the draft is still captured whole.
    sizes = vllm_config.compilation_config.decode_cudagraph_capture_request_sizes
    max_num_reqs = vllm_config.scheduler_config.max_num_seqs
    buckets = fit_buckets(sizes or (2**n for n in range(max_num_reqs.bit_length() + 1)), max_num_reqs)
    # Stock's later steps have graphs for larger batches than the target has, and at finer steps.
    buckets += [size for size in stock_buckets if size > buckets[-1]]
    buckets = with_gaps_filled(drafts_by_batch_size(vllm_config), buckets, stock_buckets)
    if not limit or len(buckets) <= limit:
        return buckets
    logger.info_once(
        "graph-proposer thins %d buckets to %d, since each is compiled. Set speculator_options.buckets to choose.",
        *(len(buckets), limit),
    )
    return thin_buckets(buckets, limit)


def drafts_by_batch_size(vllm_config: Any) -> list[int]:
    k, max_num_reqs = vllm_config.speculative_config.num_speculative_tokens, vllm_config.scheduler_config.max_num_seqs
    return draft_schedule(vllm_config) or [k] * (max_num_reqs + 1)


def draft_schedule(vllm_config: Any) -> list[int] | None:
    """The number of drafts that each batch size wants, if it varies."""
    spec = vllm_config.speculative_config
    if not (ranges := spec.num_speculative_tokens_per_batch_size):
        return None
    max_num_reqs = vllm_config.scheduler_config.max_num_seqs
    return list(build_dynamic_sd_schedule_lookup(ranges, max_num_reqs, spec.num_speculative_tokens))
