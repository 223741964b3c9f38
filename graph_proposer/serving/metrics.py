"""Carries a worker's counts to the log, and to /metrics through prometheus_client's multi-process files."""

import atexit
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector
from vllm import envs
from vllm.logger import init_logger

from graph_proposer.counts import Counts

logger = init_logger("vllm.graph_proposer")

_FOLDER_VARIABLE = "GRAPH_PROPOSER_METRICS_DIR"
# Each metric's label names and help. No label takes a user's text.
_COUNTERS = {
    "replays": (["bucket"], "Draft rounds that ran as one graph replay."),
    "fallbacks": (["reason"], "Proposals that did eager work."),
    "padded_rows": (["bucket"], "Rows of replayed graphs that held no request."),
    "audits": (["result"], "Rounds that were also run eagerly and compared."),
    "captures": ([], "Attempts to capture a draft graph."),
}
_GAUGES = {
    "backend": (["backend", "reason"], "Engines that draft on this backend, and why if it is not the one asked for."),
    "self_check": (["result"], "Engines whose start-up check ended so."),
    "graphs": (["bucket"], "Engines that have a graph for this bucket."),
}


def publish_metrics() -> None:
    """Call in the front end before it starts the workers, which inherit the folder's name."""
    _front_end().drafting_on("", "", "")  # the hand-over of an earlier engine in this process


def publish_handover(reason: str) -> None:
    """For a run that goes to stock so early that no worker has a speculator of ours."""
    _front_end().drafting_on("stock", reason, "not_run")


@cache
def _front_end() -> Counts:
    folder = os.environ[_FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="graph-proposer-metrics-")
    owner = os.getpid()  # a forked worker inherits the exit handler
    MultiProcessCollector(REGISTRY, folder)  # type: ignore[no-untyped-call]
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return create_counts(None, rank=0)


class PublishedCounts(Counts):
    def __init__(self, folder: str) -> None:
        super().__init__()
        # The collector reads the kind from the name. A process may hold several engines, one after another.
        paths = (Path(folder, f"{kind}_graph-proposer-{uuid.uuid4().hex}.db") for kind in ("counter", "gauge_sum"))
        self._counters, self._gauges = (MmapedDict(str(path)) for path in paths)  # type: ignore[no-untyped-call]
        self._raised: dict[str, list[str]] = {name: [] for name in _GAUGES}
        self._backend, self._logged_at, self._logged = "", time.monotonic(), Counts()
        # A series that first appears at 1 has no increase to alert on.
        for counter, label in (("audits", "mismatch"), ("captures", None)):
            self._add(counter, label, 0)

    def serving_with(self, buckets: Sequence[int]) -> None:
        self._raise_only("graphs", [(str(bucket),) for bucket in buckets])

    def retired(self, remaining: Sequence[int]) -> None:
        super().retired(remaining)
        self._backend = self._backend if remaining else "eager"
        self._raise_only("backend", [(self._backend, "audit")])

    def drafting_on(self, backend: str, reason: str, self_check: str) -> None:
        self._backend = backend
        self._raise_only("backend", [(backend, reason)] if backend else [])
        self._raise_only("self_check", [(self_check,)] if backend else [])

    def log_if_due(self) -> None:
        """What happened since the last line."""
        if time.monotonic() - self._logged_at < envs.VLLM_LOG_STATS_INTERVAL:
            return
        before, now = self._logged, Counts()
        now.replays, now.fallbacks, now.audits = self.replays.copy(), self.fallbacks.copy(), self.audits.copy()
        now.padded_rows = self.padded_rows
        if (now.replays, now.fallbacks) == (before.replays, before.fallbacks):
            return
        logger.info(
            "graph-proposer on %s: replays by bucket %s, %d padded rows, fallbacks %s, audits %s.",
            self._backend,
            dict(sorted((now.replays - before.replays).items())),
            now.padded_rows - before.padded_rows,
            {reason.value: count for reason, count in (now.fallbacks - before.fallbacks).items()},
            dict(now.audits - before.audits),
        )
        self._logged_at, self._logged = time.monotonic(), now

    def _add(self, counter: str, label: str | None = None, amount: int = 1) -> None:
        key = _key(counter, () if label is None else (label,))
        value, _ = self._counters.read_value(key)  # type: ignore[no-untyped-call]
        self._counters.write_value(key, value + amount, 0.0)  # type: ignore[no-untyped-call]

    def _raise_only(self, gauge: str, labels: list[tuple[str, ...]]) -> None:
        keys = [_key(gauge, each) for each in labels]
        for key in self._raised[gauge] + keys:
            self._gauges.write_value(key, float(key in keys), 0.0)  # type: ignore[no-untyped-call]
        self._raised[gauge] = keys


@cache
def _key(metric: str, labels: tuple[str, ...]) -> str:
    (names, description), family = (_COUNTERS | _GAUGES)[metric], f"graph_proposer_{metric}"
    return mmap_key(family, f"{family}_total" if metric in _COUNTERS else family, names, list(labels), description)


def create_counts(vllm_config: Any, rank: int) -> Counts:
    """Every tensor-parallel rank does the same, so only the first publishes."""
    # With several API servers vLLM has a folder of its own, and serves only what is in it.
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(_FOLDER_VARIABLE)
    return PublishedCounts(folder) if rank == 0 and folder and Path(folder).is_dir() else Counts()
