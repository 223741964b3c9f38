"""The part of `tune` that runs in the workers. It times each `propose`, records it, or leaves the draft out."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_proposer.engine.commands.draft_recorder import DraftRecorder
from graph_proposer.engine.commands.variant import Runs, Variant
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.speculator import GraphSpeculator
from graph_proposer.round.stepwise import StepwiseRound
from graph_proposer.serving.states import Drafting


class DraftTimes(NamedTuple):
    propose_ms: list[float]  # of each call
    replay_ms: list[float]  # of each graph of ours that ran its steps one by one


class _Timer:
    """Times each `with` block. On a device it records events, which do not hold up the host as a wait would."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []  # of each start and each end

    def __enter__(self) -> None:
        self._mark()

    def __exit__(self, *error: object) -> None:
        self._mark()

    def take(self) -> list[float]:
        """Returns the milliseconds of each block since the last call."""
        spans = list(zip(self._marks[::2], self._marks[1::2], strict=True))
        self._marks.clear()
        if self._device.type == "cpu":
            return [1e3 * (end - start) for start, end in spans]
        torch.get_device_module(self._device).synchronize()
        return [start.elapsed_time(end) for start, end in spans]

    def _mark(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(torch.get_device_module(self._device).Event(enable_timing=True))
            self._marks[-1].record()


class _DraftClock:
    def __init__(self, runner: Any) -> None:
        self.is_drafting = True
        self.recorder: DraftRecorder | None = None
        self.propose = _Timer(runner.device)
        self.replay = _Timer(runner.device)
        self._no_drafts = torch.zeros_like(runner.req_states.draft_tokens)
        Patch.PROPOSE.wrap(self._propose_if_drafting, runner.speculator)
        if isinstance(runner.speculator, GraphSpeculator):
            state = runner.speculator.proposer.lifecycle.state
            # The graph of such a round runs all the head's steps, however few are wanted.
            if isinstance(state, Drafting) and isinstance(state.drafter.dispatcher.round, StepwiseRound):
                state.drafter.dispatcher.replay_timer = self.replay

    def _propose_if_drafting(self, propose: Callable[..., Tensor], input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.recorder:
            self.recorder.record(propose, input_batch, *args, **kwargs)
        elif self.is_drafting or kwargs.get("num_speculative_tokens") != 0:
            with self.propose:
                return propose(input_batch, *args, **kwargs)
        return self._no_drafts[: input_batch.num_reqs]


def install(worker: Any) -> str | None:
    """Returns who drafts, and why if that is not what was asked for. Early pipeline stages have no draft."""
    speculator = worker.model_runner.speculator
    Patch.DRAFT_CLOCK.set(speculator and _DraftClock(worker.model_runner), worker)
    if not isinstance(speculator, GraphSpeculator):
        return None if speculator is None else "stock"
    states = (series for series, value in speculator.proposer.counts.values.items() if value and series[0] == "backend")
    return next((f"{backend} ({reason})" if reason else backend for _, backend, reason in states), None)


def set_recording(worker: Any, variants: Sequence[Variant] | None) -> None:
    """None ends it."""
    if clock := Patch.DRAFT_CLOCK.get(worker):
        clock.recorder = None if variants is None else DraftRecorder(worker.model_runner, variants)


def take_runs(worker: Any, request_id: str, prompt_length: int, answer: Sequence[int]) -> list[Runs] | None:
    clock = Patch.DRAFT_CLOCK.get(worker)
    return clock.recorder.take_runs(request_id, prompt_length, answer) if clock else None


def set_drafting(worker: Any, is_drafting: bool) -> None:
    if clock := Patch.DRAFT_CLOCK.get(worker):
        clock.is_drafting = is_drafting


def verify_all_drafts(worker: Any) -> None:
    """From now on a round verifies k drafts of every request, so that its time is that of a known number."""
    speculator = worker.model_runner.speculator
    if isinstance(speculator, GraphSpeculator) and (lookup := speculator.proposer.lookup):
        lookup.search = lookup.search._replace(num_to_verify=None)


def take_times(worker: Any) -> DraftTimes | None:
    clock = Patch.DRAFT_CLOCK.get(worker)
    return DraftTimes(clock.propose.take(), clock.replay.take()) if clock else None
