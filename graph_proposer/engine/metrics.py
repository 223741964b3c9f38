"""Connects graph-proposer's counts to vLLM's /metrics route and to an offline `LLM`."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Metric
from prometheus_client.registry import Collector
from vllm import envs

from graph_proposer.engine.patches import Patch
from graph_proposer.round.counts import Counts
from graph_proposer.serving.report import metrics


def publish_metrics() -> None:
    """Call it in the front end before that starts the workers."""
    is_headless = any(frame.name == Patch.RUN_HEADLESS.attribute for frame in traceback.extract_stack())
    if is_headless:  # under `vllm serve --headless` this node serves no /metrics, and its workers should say so
        metrics.stop_sharing_file()
    else:
        metrics.share_file(_add_to_every_scrape)


def create_counts(vllm_config: Any, rank: int) -> Counts:
    """Call it in the worker. Every tensor-parallel rank counts the same, so only the first publishes."""
    Patch.WORKER_METRICS.set(_metrics_of)
    if rank != 0:
        return Counts()
    return metrics.published_counts(
        model_name=str(vllm_config.speculative_config.target_model_config.served_model_name),
        engine=str(vllm_config.parallel_config.data_parallel_index),
        log_interval=lambda: envs.VLLM_LOG_STATS_INTERVAL,
    )


def _metrics_of(worker: Any) -> dict[str, dict[str, int]]:
    """This is what `llm.collective_rpc("graph_proposer_metrics")` calls."""
    return metrics.by_name_and_labels(worker.model_runner.speculator.proposer.counts)


def _add_to_every_scrape(ours: Collector) -> None:
    """With several API servers, each scrape makes a new registry with one collector, so ours has to join that one."""

    def collect(own: Callable[[Collector], Iterable[Metric]], collector: Collector) -> list[Metric]:
        return [*own(collector), *ours.collect()]

    Patch.SCRAPE.wrap(collect)
