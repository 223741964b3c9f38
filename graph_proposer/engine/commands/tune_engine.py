"""One engine that can run every k up to its own, and with no speculation, so that they can take turns."""

import time
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count, islice
from statistics import fmean
from typing import Any
from uuid import uuid4

from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from graph_proposer.capture.buckets import select_bucket
from graph_proposer.engine.commands import draft_clock
from graph_proposer.engine.commands.cost import Cost
from graph_proposer.engine.commands.frontend import Prompt
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.patches import Patch
from graph_proposer.errors import naming_failure
from graph_proposer.serving.options import Options

TIMED = 5  # rounds in one timing

# Sampling settings with which nothing but the model's length ends a request. A grammar ends it once it is complete.
_ENDLESS: dict[str, object] = {
    "max_tokens": None,
    "ignore_eos": True,
    "stop": [],
    "stop_token_ids": [],
    "structured_outputs": None,
    "repetition_detection": None,
}


class DoesNotFit(Exception):
    """The KV cache cannot hold the batch."""


@dataclass(frozen=True)
class Answer:
    num_tokens: int
    rounds: list[int]  # by the number of drafts that they accepted, from 0 to k


def room_for_a_timing(server: Server) -> int:
    """Returns the positions that one timing takes after a prompt, with some to spare for the rounds in flight."""
    return (2 * server.settling_rounds + TIMED) * (server.k + 1)


def _tuning_config(server: Server, sizes: Sequence[int]) -> Any:
    """Returns the server's VllmConfig, with a graph of the target for every k at the batch sizes that we time."""
    line, k = server.line, server.k
    # vLLM captures a k up to the largest batch that its schedule gives that k. So each gets one past the server's.
    most = server.max_num_seqs
    schedule = [[1, most, k], *([most + less, most + less, k - less] for less in range(1, k + 1))]
    compilation = deepcopy(line.flags.compilation_config)
    captured = server.config.compilation_config.decode_cudagraph_capture_request_sizes
    if captured and not (compilation.cudagraph_capture_sizes or line.flags.cudagraph_capture_sizes):
        needed = {select_bucket(sorted(captured), size) or max(captured) for size in sizes}
        compilation.decode_cudagraph_capture_request_sizes = sorted(needed)
    speculative = server.speculative | {"num_speculative_tokens_per_batch_size": schedule}
    if (spec := server.config.speculative_config).custom_method:
        # Half of a new server's rounds are eager controls, which would make its drafts look slower than they will be.
        options = Options.parse(spec.speculator_options).model_dump(mode="json", exclude_defaults=True)
        speculative["speculator_options"] = options | {"control_rounds": False}
    return line.engine_config(
        speculative,
        max_num_seqs=most + k,
        max_num_batched_tokens=max(server.config.scheduler_config.max_num_batched_tokens, most + k),
        compilation_config=compilation,
        per_request_spec_decode_metrics="summary",
        # A request's outputs count its rounds, so each round must give one.
        stream_interval=1,
        # A batch is timed once all its prompts are in. Holding them back would look like a full cache.
        prefill_schedule_interval=1,
        # The server's router and its traces must not hear of an engine that serves no one.
        kv_events_config=None,
        otlp_traces_endpoint=None,
        collect_detailed_traces=None,
    )


class TuneEngine:
    def __init__(self, server: Server, sizes: Sequence[int]) -> None:
        with naming_failure("The engine did not start"):
            config = _tuning_config(server, sizes)
            self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._ids = map(str, count())
        self._server = server
        self.device_name: str = current_platform.get_device_name()
        self.max_model_len: int = self._engine.model_config.max_model_len
        self.drafter = next(filter(None, self._engine.collective_rpc(draft_clock.install)), "unknown")
        self._tokens: dict[str, int] = {}  # of each request in the batch, how many it has got

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def answers(self, prompts: Sequence[Prompt], at_once: int) -> Iterator[Answer]:
        """Yields each prompt's answer under its own sampling settings, as it ends."""
        return self._complete(prompts, at_once, {})

    def time_prompts(self, prompts: Sequence[Prompt]) -> Cost:
        """Returns the mean cost of one of their tokens, with nothing cached."""
        self.end_batch()
        self._engine.reset_encoder_cache()
        # A new salt also misses in offloaded and remote caches, which are not ours to empty.
        salt = {"cache_salt": uuid4().hex}
        unseen = [replace(prompt, engine_input=prompt.engine_input | salt) for prompt in prompts]
        self._draft_times()
        start = time.perf_counter()
        list(self._complete(unseen, len(prompts), _ENDLESS | {"max_tokens": 1, "min_tokens": 0}))
        total = 1e3 * (time.perf_counter() - start)
        draft = sum(self._draft_times().propose_ms)
        tokens = sum(prompt.num_tokens for prompt in prompts)
        return Cost((total - draft) / tokens, draft / tokens)

    def begin_batch(self, prompts: Sequence[Prompt]) -> None:
        """Its requests go on until `end_batch`, or to the model's length."""
        self.end_batch()
        self._use(0)  # so that the first to begin do not run far ahead
        for prompt in prompts:
            name, _ = self._add(prompt, RequestOutputKind.DELTA, _ENDLESS)
            self._tokens[name] = 0
        stalled = 0
        while (begun := sum(map(bool, self._tokens.values()))) < len(prompts):
            stalled = stalled + 1 if begun >= len(self._scheduler.running) else 0
            if stalled > self._server.settling_rounds + 1:
                raise DoesNotFit
            self._step()

    def end_batch(self) -> None:
        self._engine.abort_request(list(self._tokens))
        self._tokens.clear()

    @property
    def batch_size(self) -> int:
        return len(self._tokens)

    @property
    def longest_answer(self) -> int:
        return max(self._tokens.values())

    def time_round(self, k: int | None) -> Cost:
        """Returns the cost of a round of the batch. A `k` of None is no speculation."""
        self._use(k)
        self._run(self._server.settling_rounds)
        start = time.perf_counter()
        rounds, steps = self._run(TIMED)
        total = 1e3 * (time.perf_counter() - start) / rounds
        # A round of the whole batch takes several steps under a small token budget, or in a pipeline.
        draft, graph = (fmean(times[-steps:] or [0]) * steps / rounds for times in self._draft_times())
        if not k:
            return Cost(total) if k is None else Cost(total - draft, draft)
        # A server whose schedule has this k here would capture only that many of the graph's steps.
        return Cost(total - draft, draft - graph * (1 - k / self._server.k))

    def _complete(self, prompts: Sequence[Prompt], at_once: int, changes: Mapping[str, object]) -> Iterator[Answer]:
        self._use(self._server.k)
        waiting = iter(prompts)
        # The scheduler's own counts, since the output of a request that ends at a stop string has none.
        metrics = {}
        while True:
            for prompt in islice(waiting, at_once - self._engine.get_num_unfinished_requests()):
                name, internal_name = self._add(prompt, RequestOutputKind.FINAL_ONLY, changes)
                metrics[name] = self._scheduler.requests[internal_name].spec_decode_metrics
            if not self._engine.has_unfinished_requests():
                return
            for output in self._engine.step():
                yield Answer(len(output.outputs[0].token_ids), list(metrics.pop(output.request_id).histogram))

    def _run(self, rounds: int) -> tuple[float, int]:
        """Runs at least that many rounds. Returns how many it ran, and in how many steps of the model."""
        outputs = steps = 0
        while outputs < rounds * len(self._tokens):
            if new_outputs := self._step():
                outputs += new_outputs
                steps += 1
            if len(self._scheduler.running) < len(self._tokens):
                raise DoesNotFit
        return outputs / len(self._tokens), steps

    def _step(self) -> int:
        outputs = self._engine.step()
        for output in outputs:
            self._tokens[output.request_id] += len(output.outputs[0].token_ids)
        return len(outputs)

    def _use(self, k: int | None) -> None:
        k_by_batch_size = Patch.SCHEDULE.get(self._scheduler)
        Patch.SCHEDULE.set([k or 0] * len(k_by_batch_size), self._scheduler)
        self._engine.collective_rpc(draft_clock.set_drafting, args=(k is not None,))

    def _draft_times(self) -> draft_clock.DraftTimes:
        """Returns the times since the last call. The last worker is in the pipeline stage that drafts."""
        times: draft_clock.DraftTimes = self._engine.collective_rpc(draft_clock.take_times)[-1]
        return times

    def _add(self, prompt: Prompt, kind: RequestOutputKind, changes: Mapping[str, object]) -> tuple[str, str]:
        """Returns the request's name in its outputs and in the scheduler. `changes` are to its sampling settings."""
        params = deepcopy(prompt.params)
        for setting, value in changes.items():
            setattr(params, setting, deepcopy(value))
        params.output_kind = kind
        params.detokenize = bool(params.stop)  # the text is needed only to find a stop string
        name = next(self._ids)
        return name, self._engine.add_request(name, prompt.engine_input, params)
