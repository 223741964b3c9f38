"""One engine that can run every k up to its own, and with no speculation, so that they can take turns."""

import time
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count, islice
from statistics import fmean
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from graph_proposer.capture.buckets import select_bucket
from graph_proposer.cli.tune import clock
from graph_proposer.cli.tune.result import Cost
from graph_proposer.cli.vllm_flags import ServeLine

# A new k takes this many rounds to pass through the scheduler's pipeline. Then this many are timed.
SETTLING, TIMED = 3, 5


class DoesNotFit(Exception):
    """The KV cache cannot hold the batch."""


def rounds_room(k: int) -> int:
    """The positions that one timing takes after a prompt, with some to spare for the rounds in flight."""
    return (SETTLING + TIMED + 3) * (k + 1)


def _tuning_config(line: ServeLine, server: Any, speculative: dict[str, Any], sizes: Sequence[int]) -> Any:
    """The server's, with a graph of the target for every k at the batch sizes that we time."""
    limits, k = server.scheduler_config, server.num_speculative_tokens
    # vLLM captures a k up to the largest batch that its schedule gives that k. So each gets one past the server's.
    most = limits.max_num_seqs
    schedule = [[1, most, k], *([most + less, most + less, k - less] for less in range(1, k + 1))]
    compilation = deepcopy(line.flags.compilation_config)
    captured = server.compilation_config.decode_cudagraph_capture_request_sizes
    if captured and not (compilation.cudagraph_capture_sizes or line.flags.cudagraph_capture_sizes):
        needed = {select_bucket(sorted(captured), size) or max(captured) for size in sizes}
        compilation.decode_cudagraph_capture_request_sizes = sorted(needed)
    return line.engine_config(
        speculative | {"num_speculative_tokens_per_batch_size": schedule},
        max_num_seqs=most + k,
        max_num_batched_tokens=max(limits.max_num_batched_tokens, most + k),
        compilation_config=compilation,
        per_request_spec_decode_metrics="summary",
    )


class Engine:
    def __init__(
        self, line: ServeLine, server: Any, speculative: dict[str, Any], sizes: Sequence[int], sampling: dict[str, Any]
    ) -> None:
        self._engine = LLMEngine.from_vllm_config(
            _tuning_config(line, server, speculative, sizes), disable_log_stats=True
        )
        self._scheduler = self._engine.engine_core.engine_core.scheduler
        self.k, self._sampling, self._ids = server.num_speculative_tokens, sampling, map(str, count())
        self.max_model_len: int = self._engine.model_config.max_model_len
        self.drafter = next(filter(None, self._engine.collective_rpc(clock.install)), "unknown")
        self._tokens: dict[str, int] = {}  # of each request in the batch, how many it has got

    def shut_down(self) -> None:
        self._engine.engine_core.shutdown()

    def answers(self, prompts: Sequence[list[int]], max_tokens: int, at_once: int) -> Iterator[Any]:
        """Each prompt's CompletionOutput, as it ends."""
        self._use(self.k)
        waiting = iter(prompts)
        while True:
            for prompt in islice(waiting, at_once - self._engine.get_num_unfinished_requests()):
                self._add(prompt, RequestOutputKind.FINAL_ONLY, max_tokens=max_tokens)
            if not self._engine.has_unfinished_requests():
                return
            yield from (output.outputs[0] for output in self._engine.step())

    def time_prompts(self, prompts: Sequence[list[int]]) -> Cost:
        """Of one of their tokens, with nothing cached."""
        self.end_batch()
        self._engine.reset_prefix_cache()
        self._draft_times()
        start = time.perf_counter()
        list(self.answers(prompts, 1, len(prompts)))
        total, draft, tokens = 1e3 * (time.perf_counter() - start), sum(self._draft_times()[0]), sum(map(len, prompts))
        return Cost((total - draft) / tokens, draft / tokens)

    def begin_batch(self, prompts: Sequence[list[int]]) -> None:
        """Its requests go on until `end_batch`, or to the model's length."""
        self.end_batch()
        self._use(0)  # so that the first to begin do not run far ahead
        for prompt in prompts:
            name = self._add(prompt, RequestOutputKind.DELTA, max_tokens=None, ignore_eos=True)
            self._tokens[name] = 0
        stalled = 0
        while (begun := sum(map(bool, self._tokens.values()))) < len(prompts):
            stalled = stalled + 1 if begun >= len(self._scheduler.running) else 0
            if stalled > SETTLING + 1:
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
        """Of the batch. None is no speculation."""
        self._use(k)
        self._run(SETTLING)
        start = time.perf_counter()
        rounds = self._run(TIMED)
        total = 1e3 * (time.perf_counter() - start) / rounds
        draft, graph = (fmean(times[-TIMED:] or [0]) for times in self._draft_times())
        if not k:
            return Cost(total) if k is None else Cost(total - draft, draft)
        # A server whose schedule has this k here would capture only that many of the graph's steps.
        return Cost(total - draft, draft - graph * (1 - k / self.k))

    def _run(self, rounds: int) -> float:
        outputs = 0
        while outputs < rounds * len(self._tokens):
            outputs += self._step()
            if len(self._scheduler.running) < len(self._tokens):
                raise DoesNotFit
        return outputs / len(self._tokens)

    def _step(self) -> int:
        outputs = self._engine.step()
        for output in outputs:
            self._tokens[output.request_id] += len(output.outputs[0].token_ids)
        return len(outputs)

    def _use(self, k: int | None) -> None:
        self._scheduler.dynamic_sd_lookup = [k or 0] * len(self._scheduler.dynamic_sd_lookup)
        self._engine.collective_rpc(clock.set_drafting, args=(k is not None,))

    def _draft_times(self) -> tuple[list[float], list[float]]:
        times: tuple[list[float], list[float]] = self._engine.collective_rpc(clock.take_times)[-1]
        return times

    def _add(self, prompt: list[int], kind: Any, **settings: Any) -> str:
        name, params = next(self._ids), SamplingParams(**self._sampling | settings, output_kind=kind, detokenize=False)
        self._engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, params)
        return name
