"""Carries a worker's counts to the API server's /metrics, through prometheus_client's multi-process files."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from prometheus_client import REGISTRY
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from graph_proposer.dispatcher import Fallback
from graph_proposer.proposer import Counts

_FOLDER_VARIABLE = "GRAPH_PROPOSER_METRICS_DIR"
_REPLAYS = "graph_proposer_replays_total", "bucket", "Draft rounds that ran as one graph replay."
_FALLBACKS = "graph_proposer_fallbacks_total", "reason", "Proposals that did eager work."


@cache
def publish_metrics() -> None:
    """Call in the front end before it starts the workers, which inherit the folder's name."""
    folder = os.environ[_FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="graph-proposer-metrics-")
    owner = os.getpid()  # a forked worker inherits the exit handler
    MultiProcessCollector(REGISTRY, folder)  # type: ignore[no-untyped-call]
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)


class PublishedCounts(Counts):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._file = MmapedDict(str(Path(folder, f"counter_graph-proposer-{os.getpid()}.db")))  # type: ignore[no-untyped-call]

    def replay(self, bucket: int) -> None:
        super().replay(bucket)
        self._add(_key(_REPLAYS, str(bucket)))

    def fallback(self, reason: Fallback) -> None:
        super().fallback(reason)
        self._add(_key(_FALLBACKS, reason.value))

    def _add(self, key: str) -> None:
        value, _ = self._file.read_value(key)  # type: ignore[no-untyped-call]
        self._file.write_value(key, value + 1, 0.0)  # type: ignore[no-untyped-call]


@cache
def _key(metric: tuple[str, str, str], label_value: str) -> str:
    name, label, description = metric
    return mmap_key(name.removesuffix("_total"), name, [label], [label_value], description)


def create_counts(rank: int) -> Counts:
    """Every tensor-parallel rank does the same, so only the first publishes."""
    # With several API servers vLLM has a folder of its own, and serves only what is in it.
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(_FOLDER_VARIABLE)
    return PublishedCounts(folder) if rank == 0 and folder and Path(folder).is_dir() else Counts()
