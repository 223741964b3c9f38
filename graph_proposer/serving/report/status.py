"""Tells the operator who drafts and why, in the gauges and in the log."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import NamedTuple

import torch

from graph_proposer.families import PREFIX
from graph_proposer.reasons import Failure, NoGraphs
from graph_proposer.round.counts import Counts
from graph_proposer.round.dummy_run import Captured
from graph_proposer.round.overflow import OverflowWatch
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.states import Bound, Drafting, HandedOver, Loaded, State, Unloaded

logger = logging.getLogger("vllm.graph_proposer")


class Gauges(NamedTuple):
    backend: str = ""  # empty if nobody drafts
    reason: str = ""  # why that is not what was asked for
    self_check: str = ""
    buckets: Sequence[int] = ()


class Status:
    def __init__(self, settings: Settings, counts: Counts, device: torch.device, *, is_first_rank: bool) -> None:
        self._settings = settings
        self._is_first_rank = is_first_rank
        self._shown = Gauges()
        self._said_once: set[str] = set()
        self.counts = counts
        self.overflow = OverflowWatch(settings.dtype, device)
        self.lasting_step_down: StepDown | None = None  # one that was taken as the weights loaded
        self.start_up_seconds = 0.0  # spent packing weights, checking and capturing

    def show_settings(self) -> None:
        settings = self._settings
        options = settings.options.model_dump_json(exclude_defaults=True)
        self.counts.configured(version("graph-proposer"), PREFIX + settings.method, settings.k, options)

    def show(self, state: State) -> None:
        """Sets the gauges. While the draft waits for a new cache or sleeps, they stay as they were."""
        if isinstance(state, Loaded) or (isinstance(state, Bound) and state.was_released):
            return
        gauges = Gauges() if isinstance(state, Unloaded) else self._gauges_of(state)
        if gauges != self._shown:
            self._shown = gauges
            self.counts.drafting_on(gauges.backend, gauges.reason, gauges.self_check)
            self.counts.serving_with(gauges.buckets)

    def _gauges_of(self, state: Bound | Drafting | HandedOver) -> Gauges:
        lasting = self.lasting_step_down
        if isinstance(state, HandedOver):
            has_stepped_down = lasting and state.self_check != "failed"
            return Gauges("stock", state.reason, "stepped_down" if has_stepped_down else state.self_check)
        buckets = state.drafter.dispatcher.buckets
        if isinstance(state, Drafting) and state.bound.retired:
            reason = Failure.AUDIT.label
        elif state.step_downs:
            reason = state.step_downs[-1].reason.label
        elif not buckets:
            reason = (self._settings.no_graphs or NoGraphs.NOT_CAPTURED).label
        else:
            reason = lasting.reason.label if lasting else ""
        backend = state.backend if isinstance(state, Drafting) and buckets else "eager"
        return Gauges(backend, reason, "stepped_down" if state.step_downs or lasting else "passed", buckets)

    def log_if_due(self) -> None:
        self.counts.log_if_due()
        self.overflow.poll()

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.start_up_seconds += time.perf_counter() - start

    def log_step_down(self, step_down: StepDown) -> None:
        logger.warning("graph-proposer steps down to %s, because %s.", step_down.to, step_down.because)

    def log_table(self, rows: Sequence[tuple[str, Captured]]) -> None:
        if not self._is_first_rank:
            return
        lines = [f"{'bucket':>6}  {'backend':<19} {'capture':>8} {'memory':>9} {'vs eager':>9}  check"]
        for backend, row in rows:
            speed = "-" if row.speedup is None else f"{row.speedup:.1f}x"
            cost = f"{row.seconds:6.1f} s {row.memory_bytes >> 20:5d} MiB"
            lines.append(f"{row.bucket:6d}  {backend:<19} {cost} {speed:>9}  {row.fault or 'passed'}")
        logger.info("graph-proposer's graphs, each checked against eager:\n%s", "\n".join(lines))

    def say_once(self, message: str) -> None:
        if message not in self._said_once:
            self._said_once.add(message)
            logger.info("%s", message)
