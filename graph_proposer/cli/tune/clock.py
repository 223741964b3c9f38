"""The part of `tune` that runs in the workers. It times each `propose`, or leaves the draft out altogether."""

import time
from collections.abc import Callable
from typing import Any

import torch

from graph_proposer.round.stepwise import StepwiseRound


class _Timed:
    """On a device it takes events, which do not hold up the host as a wait would."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function, self._device = function, device
        self.spans: list[tuple[Any, Any]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        start = self._now()
        result = self._function(*args, **kwargs)
        self.spans.append((start, self._now()))
        return result

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return event

    def take(self) -> list[float]:
        """The milliseconds of each call since the last time."""
        spans, self.spans = self.spans, []
        if self._device.type == "cpu":
            return [1e3 * (end - start) for start, end in spans]
        torch.get_device_module(self._device).synchronize()
        return [start.elapsed_time(end) for start, end in spans]


class DraftClock:
    def __init__(self, speculator: Any) -> None:
        self.is_drafting, self._speculator = True, speculator
        self.propose = _Timed(speculator.propose, speculator.device)
        speculator.propose = self._propose_if_drafting
        self.replay = _Timed(lambda: None, speculator.device)
        dispatcher = getattr(getattr(speculator.proposer.lifecycle.state, "drafter", None), "dispatcher", None)
        if dispatcher and isinstance(dispatcher.round, StepwiseRound):  # its graph runs all k steps, wanted or not
            self.replay = dispatcher.replay = _Timed(dispatcher.replay, speculator.device)

    def _propose_if_drafting(self, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_drafting or kwargs.get("num_speculative_tokens") != 0:
            return self.propose(input_batch, *args, **kwargs)
        return self._speculator.draft_tokens[: input_batch.num_reqs]


def install(worker: Any) -> str | None:
    """Returns who drafts, and why if that is not what was asked for. Early pipeline stages have no draft."""
    if (speculator := worker.model_runner.speculator) is None:
        worker.draft_clock = None
        return None
    worker.draft_clock = DraftClock(speculator)
    states = (series for series, value in speculator.proposer.counts.values.items() if value and series[0] == "backend")
    return next((f"{backend} ({reason})" if reason else backend for _, backend, reason in states), None)


def set_drafting(worker: Any, is_drafting: bool) -> None:
    if worker.draft_clock:
        worker.draft_clock.is_drafting = is_drafting


def take_times(worker: Any) -> tuple[list[float], list[float]]:
    """Of each `propose`, and of each graph that ran step by step."""
    return (worker.draft_clock.propose.take(), worker.draft_clock.replay.take()) if worker.draft_clock else ([], [])
