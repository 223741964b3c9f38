"""Tells the operator who drafts and why, in the log and in the gauges. Under `strict`, bad news stops the engine."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger

from graph_proposer.round.overflow import OverflowWatch
from graph_proposer.selfcheck.graphs import Captured
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.serving.lifecycle import HandedOver
from graph_proposer.serving.report.metrics import create_counts, publish_settings

logger = init_logger("vllm.graph_proposer")


class Status:
    def __init__(self, speculator: Any, rank: int, *, strict: bool) -> None:
        self._method, self._rank, self.is_strict = speculator.method, rank, strict
        self._config = speculator.vllm_config
        self.counts = create_counts(speculator.vllm_config, rank)
        self.overflow = OverflowWatch(speculator.dtype, speculator.device)
        self.start_up_seconds = 0.0  # packing weights, checking and capturing
        self._lasting: StepDown | None = None
        self._published: tuple[str, Sequence[int], str, str] = "", [], "", ""

    def announce_settings(self) -> None:
        """Not as the speculator is built: vllm-ascend builds two, and loads weights into only one."""
        publish_settings(self.counts, self._config)

    def hand_over(self, reason: str) -> HandedOver:
        if self.is_strict:
            raise ValueError(f"graph-proposer does not serve {reason}, and speculator_options.strict is set.")
        logger.warning("graph-proposer does not serve %s, so vLLM's stock %s speculator drafts.", reason, self._method)
        self._publish("stock", [], reason, "not_run")
        return HandedOver(reason)

    def step_down(self, steps: Sequence[StepDown]) -> None:
        for step in steps:
            if self.is_strict:
                raise ValueError(f"graph-proposer stops, because speculator_options.strict is set and {step.because}.")
            logger.warning("graph-proposer steps down to %s, because %s.", step.to, step.because)

    def step_down_for_good(self, step: StepDown) -> None:
        """One that is taken as the weights load. The gauges keep it, whatever the self-check goes on to find."""
        self.step_down([step])
        self._lasting = step
        self._publish(*self._published)

    def failed_self_check(self, reason: str) -> HandedOver:
        self._publish("stock", [], reason, "failed")
        return HandedOver("a draft that fails the self-check")

    def without_any_graph(self, reason: str) -> HandedOver:
        self.step_down([StepDown(reason, "stock", "none of its graphs has passed")])
        self._publish("stock", [], reason, "failed")
        return HandedOver("a draft whose graphs all fail the self-check")

    def retired_every_graph(self) -> HandedOver:
        """An audit never stops a server, so `strict` has no say."""
        logger.warning("graph-proposer has no graph left, so vLLM's stock %s speculator drafts.", self._method)
        self._publish("stock", [], "audit", self._published[-1])
        return HandedOver("a draft whose graphs were all retired")

    def stock_without_graphs(self) -> None:
        logger.warning(
            "The stock speculator takes over with no graphs, since vLLM cannot capture during a step. Restart the "
            "server, with speculator_options.audit to have stock's graphs captured beside ours."
        )

    def without_graphs(self, setting: str) -> None:
        logger.info("graph-proposer drafts eagerly, with no graphs, because of %s.", setting)

    def drafting(self, backend: str, buckets: Sequence[int], steps: Sequence[StepDown], reason: str) -> None:
        """`reason` says why this is not what was asked for, unless a step down does."""
        self._publish(backend, buckets, steps[-1].reason if steps else reason, "stepped_down" if steps else "passed")

    def captured(self, backend: str, buckets: Sequence[int], steps: Sequence[StepDown]) -> None:
        self.drafting(backend if buckets else "eager", buckets, steps, "" if buckets else "not_captured")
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
        if self._lasting and backend:
            reason, self_check = reason or self._lasting.reason, "failed" if self_check == "failed" else "stepped_down"
        self._published = backend, buckets, reason, self_check
        self.counts.drafting_on(backend, reason, self_check)
        self.counts.serving_with(buckets)
