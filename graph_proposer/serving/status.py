"""Tells the operator who drafts and why, in the log and in the gauges. Under `strict`, bad news stops the engine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger

from graph_proposer.overflow import OverflowWatch
from graph_proposer.selfcheck.graphs import Captured
from graph_proposer.selfcheck.ladder import StepDown
from graph_proposer.serving.lifecycle import HandedOver
from graph_proposer.serving.metrics import create_counts

logger = init_logger("vllm.graph_proposer")


class Status:
    def __init__(self, speculator: Any, rank: int, *, strict: bool) -> None:
        self._method, self._rank, self.is_strict = speculator.method, rank, strict
        self.counts = create_counts(speculator.vllm_config, rank)
        self.overflow = OverflowWatch(speculator.dtype, speculator.device)
        self.start_up_seconds = 0.0  # packing weights, checking and capturing

    def hand_over(self, reason: str) -> HandedOver:
        if self.is_strict:
            raise ValueError(f"graph-proposer does not serve {reason}, and speculator_options.strict is set.")
        logger.warning("graph-proposer does not serve %s, so vLLM's stock %s speculator drafts.", reason, self._method)
        self._publish("stock", [], reason, "not_run")
        return HandedOver(reason)

    def watching_stock(self, obstacle: str | None) -> None:
        if obstacle:
            logger.info("graph-proposer counts stock's rounds, but does not compare its graphs under %s.", obstacle)
        else:
            logger.info("graph-proposer compares each of stock's graphs with eager on its first rounds.")

    def step_down(self, steps: Sequence[StepDown]) -> None:
        for step in steps:
            if self.is_strict:
                raise ValueError(f"graph-proposer stops, because speculator_options.strict is set and {step.because}.")
            logger.warning("graph-proposer steps down to %s, because %s.", step.to, step.because)

    def failed_self_check(self) -> HandedOver:
        self._publish("stock", [], "self_check", "failed")
        return HandedOver("a draft that fails the self-check")

    def without_any_graph(self) -> HandedOver:
        self.step_down([StepDown("graph", "stock", "none of its graphs has passed")])
        self._publish("stock", [], "graph", "failed")
        return HandedOver("a draft whose graphs all fail the self-check")

    def without_graphs(self, setting: str) -> None:
        logger.info("graph-proposer drafts eagerly, with no graphs, because of %s.", setting)

    def drafting(self, backend: str, buckets: Sequence[int], steps: Sequence[StepDown], reason: str) -> None:
        """`reason` says why this is not what was asked for, unless a step down does."""
        self._publish(backend, buckets, steps[-1].reason if steps else reason, "stepped_down" if steps else "passed")

    def captured(self, backend: str, buckets: Sequence[int], steps: Sequence[StepDown], reason: str) -> None:
        self.drafting(backend if buckets else "eager", buckets, steps, reason if buckets else "not_captured")
        logger.info("graph-proposer captured buckets %s on %s in %.1f s.", buckets, backend, self.start_up_seconds)

    def stopped(self) -> None:
        self._publish("", [], "", "")

    def log_table(self, rows: Sequence[tuple[str, Captured]]) -> None:
        if self._rank:
            return
        lines = [f"{'bucket':>6}  {'backend':<19} {'capture':>8} {'memory':>9} {'vs eager':>9}  check"]
        for backend, row in rows:
            speed = "-" if row.speedup is None else f"{row.speedup:.1f}x"
            cost = f"{row.seconds:6.1f} s {row.memory_bytes >> 20:5d} MiB"
            lines.append(f"{row.bucket:6d}  {backend:<19} {cost} {speed:>9}  {row.fault or 'passed'}")
        logger.info("graph-proposer's graphs, each checked against eager:\n%s", "\n".join(lines))

    def log_if_due(self) -> None:
        self.counts.log_if_due()
        self.overflow.poll()

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.start_up_seconds += time.perf_counter() - start

    def _publish(self, backend: str, buckets: Sequence[int], reason: str, self_check: str) -> None:
        self.counts.drafting_on(backend, reason, self_check)
        self.counts.serving_with(buckets)
