"""Carries a worker's counts to /metrics, to an offline `LLM` and to the log.

vLLM has no route from a worker to /metrics, so the front end opens a file and the workers count in it. The file has no
name: no cleaner of the temporary folder finds it, and it goes with the last process that holds it, even after a kill.
Workers open it as /proc/<front end>/fd/<n>, which Linux allows only to the same user.
"""

import fcntl
import json
import mmap
import os
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.metadata import version
from typing import IO, Any

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from vllm import envs
from vllm.logger import init_logger

from graph_proposer.round.counts import COUNTERS, GAUGES, Counts, Series
from graph_proposer.methods import PREFIX
from graph_proposer.engine.config.callers import is_headless
from graph_proposer.serving.options import Options

logger = init_logger("vllm.graph_proposer")

_ADDRESS_VARIABLE = "GRAPH_PROPOSER_METRICS_FILE"
# The file is a list of records: a series' value, the length of its key, and the key as JSON, padded to whole words.
_HEADER, _WORD = struct.Struct("qq"), 8


def publish_metrics() -> None:
    """Call in the front end before it starts the workers, which inherit the file's address."""
    if is_headless():
        os.environ.pop(_ADDRESS_VARIABLE, None)  # this node serves no /metrics, and its workers should say so
        return
    descriptor = _serve_file().fileno()
    os.environ[_ADDRESS_VARIABLE] = f"{os.path.realpath('/proc/self')}/fd/{descriptor} {_identity(descriptor)}"


def create_counts(vllm_config: Any, rank: int) -> Counts:
    """Call in the worker. Every tensor-parallel rank does the same, so only the first publishes."""
    from vllm.v1.worker.worker_base import WorkerBase  # a front end has no use for it

    WorkerBase.graph_proposer_metrics = _metrics_of
    if rank != 0:
        return Counts()
    spec = vllm_config.speculative_config
    model_name = str(spec.target_model_config.served_model_name)
    engine = str(vllm_config.parallel_config.data_parallel_index)
    file = _open_inherited()
    if file is None:
        logger.warning(
            "graph-proposer's metrics leave out engine %s, which no API server on its machine started (Ray, or another "
            "node). Its counts are in this log only.",
            engine,
        )
    return Counts(_Writer(file, model_name, engine) if file else None, _PeriodicLog())


def publish_settings(counts: Counts, vllm_config: Any) -> None:
    spec = vllm_config.speculative_config
    options = Options.parse(spec.speculator_options).model_dump_json(exclude_defaults=True)
    counts.configured(version("graph-proposer"), PREFIX + spec.method, spec.num_speculative_tokens, options)


def _metrics_of(worker: Any) -> dict[str, dict[str, int]]:
    """What `llm.collective_rpc("graph_proposer_metrics")` gives: metric -> its labels' values -> value."""
    metrics: dict[str, dict[str, int]] = {_full_name(name): {} for name in COUNTERS | GAUGES}
    for (name, *labels), value in worker.model_runner.speculator.counts.values.items():
        metrics[_full_name(name)][": ".join(filter(None, labels))] = value
    return metrics


def _full_name(name: str) -> str:
    return f"graph_proposer_{name}_total" if name in COUNTERS else f"graph_proposer_{name}"


@cache
def _serve_file() -> IO[bytes]:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        REGISTRY.register(_Reader(file))
        return file
    # vLLM sets that for several API servers. Their parent builds the config first and starts the workers, so all serve
    # its file. Each scrape then makes a new registry with one collector, which is the only place to add ours.
    file = _open_inherited() or tempfile.TemporaryFile()  # noqa: SIM115
    theirs: Callable[[MultiProcessCollector], Iterable[Metric]] = MultiProcessCollector.collect
    MultiProcessCollector.collect = lambda self: [*theirs(self), *_Reader(file).collect()]  # type: ignore[method-assign]
    return file


def _open_inherited() -> IO[bytes] | None:
    path, _, identity = os.environ.get(_ADDRESS_VARIABLE, "").partition(" ")
    try:
        # On another machine, or once the front end has gone, the same path may lead to some other file.
        return open(path, "r+b", buffering=0) if _identity(path) == identity else None
    except OSError:
        return None


def _identity(file: str | int) -> str:
    status = os.stat(file)
    return f"{os.uname().nodename}:{status.st_dev}:{status.st_ino}"


class _Writer:
    """One engine's records. A new series is appended once, and from then on a count is one store to mapped memory."""

    def __init__(self, file: IO[bytes], model_name: str, engine: str) -> None:
        self._file, self._labels = file, (model_name, engine)
        self._words = memoryview(b"").cast("q")
        self._word_of: dict[Series, int | None] = {}

    def __call__(self, series: Series, value: int) -> None:
        if series not in self._word_of:
            self._word_of[series] = self._append(series)
        if (word := self._word_of[series]) is not None:
            self._words[word] = value

    def _append(self, series: Series) -> int | None:
        key = json.dumps([*series, *self._labels]).encode()
        key += b" " * (-len(key) % _WORD)
        record, descriptor = _HEADER.pack(0, len(key)) + key, self._file.fileno()
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # other engines append too
        try:
            end = os.fstat(descriptor).st_size
            try:
                if os.pwrite(descriptor, record, end) < len(record):
                    raise OSError("the disk is full")
            except OSError as error:
                os.ftruncate(descriptor, end)
                logger.warning_once("graph-proposer cannot add metrics in the temporary folder: %s", str(error))
                return None
            self._words = memoryview(mmap.mmap(descriptor, end + len(record))).cast("q")
            return end // _WORD
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)


class _Reader(Collector):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def collect(self) -> list[CounterMetricFamily | GaugeMetricFamily]:
        totals: Counter[Series] = Counter()
        for key, value in self._records():
            totals[key] += value  # offline engines of one model have the same labels
        families = {
            name: (CounterMetricFamily if name in COUNTERS else GaugeMetricFamily)(
                _full_name(name), metric.description, labels=[*metric.labels, "model_name", "engine"]
            )
            for name, metric in (COUNTERS | GAUGES).items()
        }
        for (name, *labels), total in totals.items():
            families[name].add_metric(labels, total)
        return list(families.values())

    def _records(self) -> Iterator[tuple[Series, int]]:
        """Takes no lock, so that a scrape never holds up a worker. A record that is being appended is left out."""
        descriptor, offset = self._file.fileno(), 0
        data = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        while (start := offset + _HEADER.size) <= len(data):
            value, length = _HEADER.unpack_from(data, offset)
            if (offset := start + length) <= len(data):
                yield tuple(json.loads(data[start:offset])), value


class _PeriodicLog:
    """What happened since the last line."""

    def __init__(self) -> None:
        self._logged_at, self._logged = time.monotonic(), {name: Counter[str]() for name in COUNTERS}

    def __call__(self, counts: Counts) -> None:
        if time.monotonic() - self._logged_at < envs.VLLM_LOG_STATS_INTERVAL:
            return
        now = {name: counts.of(name) for name in COUNTERS}
        news, parts = {name: now[name] - self._logged[name] for name in COUNTERS}, []
        if news["replays"] or news["fallbacks"]:
            replays = dict(sorted((int(bucket), count) for bucket, count in news["replays"].items()))
            parts += [f"replays by bucket {replays}", f"{news['padded_rows'].total()} padded rows"]
            parts.append(f"fallbacks {dict(news['fallbacks'])}")
        if news["stock_rounds"]:
            parts.append(f"stock's rounds {dict(news['stock_rounds'])}")
        if not parts:
            return
        parts.append(f"audits {dict(news['audits'])}")
        if news["lookup_rows"]:
            parts.append(f"{news['lookup_rows'].total()} drafts from lookup")
        logger.info("graph-proposer on %s: %s.", counts.backend, ", ".join(parts))
        self._logged_at, self._logged = time.monotonic(), now
