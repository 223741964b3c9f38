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
from graph_proposer.engine.commands.serve_line import SUFFIX, ServeLine
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.variant import Runs, Variant
from graph_proposer.engine.patches import Patch
from graph_proposer.errors import naming_failure
from graph_proposer.serving.options import Options

TIMED = 5  # rounds in one timing
LONG_KS = 7, 11, 15, 23, 31, 47, 63  # which are timed beyond the head's steps. A round verifies k + 1 tokens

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
    rounds: list[int]  # if drafts were verified: by the number that a round accepted, from 0 to k
    runs: list[Runs]  # if drafts were recorded: those of each variant


def devices_largest_k() -> int | None:
    if current_platform.device_type != "npu":
        return None
    from graph_proposer.engine.platforms.ascend import MAX_K

    return MAX_K


def room_for_a_timing(server: Server) -> int:
    """Returns the positions that one timing takes after a prompt, with some to spare for the rounds in flight."""
    return (2 * server.settling_rounds + TIMED) * (server.k + 1)


def _ks_to_time(k: int, head_steps: int) -> list[int]:
    return sorted({*range(min(k, max(head_steps, LONG_KS[0])) + 1), *(long for long in LONG_KS if long < k), k})


def _tuning_config(server: Server, sizes: Sequence[int], ks: Sequence[int]) -> Any:
    """Returns the server's VllmConfig, with a graph of the target for each k at the batch sizes that we time."""
    line, k = server.line, server.k
    # vLLM captures a k up to the largest batch that its schedule gives that k. So each gets one past the server's.
    most = server.max_num_seqs
    smaller = [[size, size, each] for size, each in enumerate(reversed(ks[:-1]), most + 1)]
    max_num_seqs = most + len(smaller)
    compilation = deepcopy(line.flags.compilation_config)
    captured = server.config.compilation_config.decode_cudagraph_capture_request_sizes
    if captured and not (compilation.cudagraph_capture_sizes or line.flags.cudagraph_capture_sizes):
        needed = {select_bucket(sorted(captured), size) or max(captured) for size in sizes}
        compilation.decode_cudagraph_capture_request_sizes = sorted(needed)
    speculative = line.speculative | {"num_speculative_tokens_per_batch_size": [[1, most, k], *smaller]}
    if (spec := server.config.speculative_config).custom_method:
        # Half of a new server's rounds are eager controls, which would make its drafts look slower than they will be.
        options = Options.parse(spec.speculator_options).model_dump(mode="json", exclude_defaults=True)
        speculative["speculator_options"] = options | {"control_rounds": False}
    return line.engine_config(
        speculative,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max(server.config.scheduler_config.max_num_batched_tokens, max_num_seqs),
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
    def __init__(self, line: ServeLine, sizes: Sequence[int]) -> None:
        # Under adaptive verification a round has no fixed k to time.
        speculative = {key: value for key, value in line.speculative.items() if key != "enable_adaptive_verification"}
        options = Options.parse(speculative.get("speculator_options"))
        is_suffix = speculative["method"] == SUFFIX
        with naming_failure("The engine did not start"):
            server = Server(replace(line, speculative=speculative), line.engine_config(speculative))
            self.head_steps = 0 if is_suffix else options.head_steps or server.k
            self.ks = _ks_to_time(server.k, self.head_steps)
            self._engine = LLMEngine.from_vllm_config(_tuning_config(server, sizes, self.ks), disable_log_stats=True)
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self._ids = map(str, count())
        self._server = server
        self.device_name: str = current_platform.get_device_name()
        self.max_prompt_len: int = self._engine.model_config.max_model_len - room_for_a_timing(server)
        self.learns_from_answers = is_suffix or options.history is not None
        self.drafter = next(filter(None, self._engine.collective_rpc(draft_clock.install)), "unknown")
        self._tokens: dict[str, int] = {}  # of each request in the batch, how many it has got

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def answers(
        self, prompts: Sequence[Prompt], at_once: int, variants: Sequence[Variant] | None
    ) -> Iterator[tuple[int, Answer]]:
        """Yields each prompt's index and its answer under its own sampling settings, as that ends.

        With `variants`, no draft is verified, and theirs are recorded. An empty list records the engine's own.
        """
        self._use(self._server.k if variants is None else 0)
        self._engine.collective_rpc(draft_clock.set_recording, args=(variants,))
        for index, request, tokens in self._complete(prompts, at_once, {}):
            if variants is None:
                # The scheduler's own counts, since the output of a request that ends at a stop string has none.
                yield index, Answer(len(tokens), list(request.spec_decode_metrics.histogram), runs=[])
            else:
                arguments = request.request_id, request.num_prompt_tokens, tokens
                runs = self._engine.collective_rpc(draft_clock.take_runs, args=arguments)[-1]
                yield index, Answer(len(tokens), rounds=[], runs=runs)
        self._engine.collective_rpc(draft_clock.set_recording, args=(None,))

    def time_prompts(self, prompts: Sequence[Prompt]) -> Cost:
        """Returns the mean cost of one of their tokens, with nothing cached."""
        self.end_batch()
        self._engine.reset_encoder_cache()
        # A new salt also misses in offloaded and remote caches, which are not ours to empty.
        salt = {"cache_salt": uuid4().hex}
        unseen = [replace(prompt, engine_input=prompt.engine_input | salt) for prompt in prompts]
        self._use(self._server.k)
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
        self._engine.collective_rpc(draft_clock.verify_all_drafts)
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
        unwanted = 1 - k / self.head_steps if k < self.head_steps else 0
        return Cost(total - draft, draft - graph * unwanted)

    def _complete(
        self, prompts: Sequence[Prompt], at_once: int, changes: Mapping[str, object]
    ) -> Iterator[tuple[int, Any, list[int]]]:
        """Yields a prompt's index, the scheduler's Request for it and its answer, as each ends."""
        waiting = enumerate(prompts)
        running = {}
        while True:
            for index, prompt in islice(waiting, at_once - self._engine.get_num_unfinished_requests()):
                # With a seed of its own, a request that samples gets like answers from all the engines.
                seed = {"seed": index} if prompt.params.seed is None and prompt.temperature else {}
                name, internal_name = self._add(prompt, RequestOutputKind.FINAL_ONLY, {**seed, **changes})
                running[name] = index, self._scheduler.requests[internal_name]
            if not self._engine.has_unfinished_requests():
                return
            for output in self._engine.step():
                index, request = running.pop(output.request_id)
                yield index, request, list(output.outputs[0].token_ids)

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
        params.n = 1
        params.output_kind = kind
        params.detokenize = bool(params.stop)  # the text is needed only to find a stop string
        name = next(self._ids)
        return name, self._engine.add_request(name, prompt.engine_input, params)
