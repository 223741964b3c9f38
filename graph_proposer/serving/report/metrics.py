"""Carries a worker's counts to /metrics.

vLLM has no route from a worker to /metrics, so the front end opens a file and the workers count in it. The file has no
name: no cleaner of the temporary folder finds it, and it goes with the last process that holds it, even after a kill.
Workers open it as /proc/<front end>/fd/<n>, which Linux allows only to the same user.
"""

import fcntl
import json
import logging
import mmap
import os
import struct
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from graph_proposer.round.counts import COUNTERS, GAUGES, Counts, Series
from graph_proposer.serving.report.periodic_log import PeriodicLog

logger = logging.getLogger("vllm.graph_proposer")

_ADDRESS_VARIABLE = "GRAPH_PROPOSER_METRICS_FILE"
# The file is a list of records: a series' value, the length of its key, and the key as JSON, padded to whole words.
_HEADER, _WORD = struct.Struct("qq"), 8


def share_file(add_to_every_scrape: Callable[[Collector], None]) -> None:
    """Call it in the front end before that starts the workers, which inherit the file's address."""
    descriptor = _serve_file(add_to_every_scrape).fileno()
    os.environ[_ADDRESS_VARIABLE] = f"{os.path.realpath('/proc/self')}/fd/{descriptor} {_identity(descriptor)}"


def stop_sharing_file() -> None:
    os.environ.pop(_ADDRESS_VARIABLE, None)


def published_counts(model_name: str, engine: str, log_interval: Callable[[], float]) -> Counts:
    """Returns counts that reach the front end's file, and the log every `log_interval()` seconds."""
    file = _open_inherited()
    if file is None:
        logger.warning(
            "graph-proposer's metrics leave out engine %s, which no API server on its machine started (Ray, or another "
            "node). Its counts are in this log only.",
            engine,
        )
    return Counts(_Writer(file, model_name, engine) if file else None, PeriodicLog(log_interval))


def by_name_and_labels(counts: Counts) -> dict[str, dict[str, int]]:
    metrics: dict[str, dict[str, int]] = {_full_name(name): {} for name in COUNTERS | GAUGES}
    for (name, *labels), value in counts.values.items():
        metrics[_full_name(name)][": ".join(filter(None, labels))] = value
    return metrics


def _full_name(name: str) -> str:
    return f"graph_proposer_{name}_total" if name in COUNTERS else f"graph_proposer_{name}"


@cache
def _serve_file(add_to_every_scrape: Callable[[Collector], None]) -> IO[bytes]:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        REGISTRY.register(_Reader(file))
        return file
    # vLLM sets that for several API servers. Their parent builds the config first and starts the workers, so all serve
    # its file.
    file = _open_inherited() or tempfile.TemporaryFile()  # noqa: SIM115
    add_to_every_scrape(_Reader(file))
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
                if None not in self._word_of.values():  # it is the first that fails
                    logger.warning("graph-proposer cannot add metrics in the temporary folder: %s", error)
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
