"""A line in the log every few seconds, with what the draft has done since the last one."""

import logging
import time
from collections import Counter
from collections.abc import Callable

from graph_proposer.round.counts import COUNTERS, Counts

logger = logging.getLogger("vllm.graph_proposer")


class PeriodicLog:
    def __init__(self, interval: Callable[[], float]) -> None:
        self._interval = interval
        self._logged_at = time.monotonic()
        self._logged = {name: Counter[str]() for name in COUNTERS}

    def __call__(self, counts: Counts) -> None:
        if time.monotonic() - self._logged_at < self._interval():
            return
        now = {name: counts.of(name) for name in COUNTERS}
        news = {name: now[name] - self._logged[name] for name in COUNTERS}
        parts = []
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
        self._logged_at = time.monotonic()
        self._logged = now
