"""Our `propose` against the stock speculator's, on the very arguments that a running engine passes."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import LLM, SamplingParams

from graph_proposer.cli.report import Case, Report
from graph_proposer.cli.shapes import SHAPES, save_models
from graph_proposer.cli.timing import Floor, Stopwatch, Timing
from graph_proposer.cli.update_bench import time_update
from graph_proposer.errors import naming_failure
from graph_proposer.serving.setup import Setup
from graph_proposer.serving.states import HandedOver
from graph_proposer.swap import swapped


def clock_without_interpreter(stack: ExitStack) -> Callable[[], float]:
    """Stands still while the host platform emulates a Triton kernel. Stock launches kernels that cost microseconds on
    a device, and counting their emulated time would flatter us."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return time.perf_counter
    from triton.runtime.interpreter import GridExecutor

    from graph_proposer.host.numpy_kernel import NumpyKernel

    lost = 0.0

    def untimed(launch: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal lost
            start = time.perf_counter()
            result = launch(*args, **kwargs)
            lost += time.perf_counter() - start
            return result

        return call

    for owner, name in ((GridExecutor, "__call__"), (NumpyKernel, "launch")):
        stack.enter_context(swapped(owner, name, untimed(getattr(owner, name))))
    return lambda: time.perf_counter() - lost


def _start_engine(args: argparse.Namespace, model: str, head: str, shortlist: Path | None) -> Any:
    options = {
        "backend": args.backend[0],
        "buckets": args.batch,
        "quantization": args.quantization,
        "window": args.window,
        "shortlist": shortlist and str(shortlist),
    }
    speculative = {"method": f"graph_{args.method}", "num_speculative_tokens": args.k, "speculator_options": options}
    if args.prefill:
        options["buckets"] = [1, *args.batch]
    random_target = {}
    if args.model is None:
        random_target = {"load_format": "dummy"}
        speculative["draft_load_config"] = {"load_format": "safetensors"}
    return LLM(
        model,
        dtype=args.dtype,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=args.max_model_len[0],
        max_num_seqs=max(args.batch),
        # All of a batch's prompts go in one step, so that its requests then decode together.
        max_num_batched_tokens=max(max(args.batch) * max(*args.context, args.k + 1), args.prefill or 0),
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": args.batch},
        speculative_config=speculative | {"model": head},
        **random_target,
    )


class _Engine(NamedTuple):
    llm: Any
    speculator: Any
    proposes: dict[str, Callable[..., Any]]  # by contender


def _race(
    engines: list[_Engine], stopwatch: Stopwatch, rounds: int, num_reqs: int, length: int, prefill: bool
) -> tuple[dict[str, Timing], float]:
    """Runs each engine until the wanted step comes, and holds it there. Then all repeat `propose`, in turns."""
    contenders: dict[str, Callable[[], object]] = {}
    saved: list[tuple[torch.Tensor, torch.Tensor]] = []  # stock's later steps overwrite the slots
    vocab = range(engines[0].speculator.vocab_size)
    prompts = [{"prompt_token_ids": random.Random(row).choices(vocab, k=length)} for row in range(num_reqs)]
    max_tokens = 2 * engines[0].speculator.num_speculative_steps + 3

    def hold(waiting: list[_Engine]) -> tuple[dict[str, Timing], float]:
        if not waiting:
            return stopwatch.take_turns(contenders, rounds, lambda: [a.copy_(b) for a, b in saved])
        llm, speculator, proposes = waiting[0]
        ours, results = speculator.propose, list[tuple[dict[str, Timing], float]]()

        def intercept(batch: Any, metadata: Any, slots: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            arguments = batch, metadata, slots, *args
            if not results and batch.num_reqs == num_reqs and batch.has_prefill == prefill:
                saved.extend((tensor, tensor.clone()) for tensor in slots.values())
                contenders.update({name: partial(each, *arguments, **kwargs) for name, each in proposes.items()})
                results.append(hold(waiting[1:]))
            return ours(*arguments, **kwargs)

        with swapped(speculator, "propose", intercept):
            llm.generate(prompts, SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens), use_tqdm=False)
        if not results:
            raise ValueError(
                f"The engine never ran {num_reqs} requests of {length} tokens at once. Try fewer or shorter."
            )
        return results[0]

    return hold(engines)


def _start_engines(args: argparse.Namespace, stack: ExitStack) -> list[_Engine]:
    """A shortlist changes the draft that stock shares with us, so it gets an engine of its own."""
    models, engines = (args.model, args.head), []
    # A server captures only the graphs that it will use. Here stock runs too, and must have its own.
    stack.enter_context(swapped(Setup, "stock_needs_graphs", lambda setup, state: True))
    if args.model is None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        models = save_models(SHAPES[args.shape], getattr(torch, args.stored), folder, args.max_model_len[0])
    for shortlist in dict.fromkeys([None, args.shortlist]):
        with naming_failure("The engine did not start"):
            llm = _start_engine(args, *models, shortlist)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        (speculator,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        if isinstance(state := speculator.proposer.lifecycle.state, HandedOver):
            raise ValueError(f"There is nothing to compare: the round does not serve {state.reason}.")
        plain = {f"stock {args.method}": speculator.stock.own_propose, f"graph_{args.method}": speculator.propose}
        engines.append(_Engine(llm, speculator, {"with the shortlist": speculator.propose} if shortlist else plain))
    return engines


def bench_engine(args: argparse.Namespace, report: Report) -> None:
    with ExitStack() as stack:
        engines = _start_engines(args, stack)
        speculator = engines[0].speculator
        state = speculator.proposer.lifecycle.state
        backend, round = state.backend, state.drafter.dispatcher.round
        report.setup |= {"backend": backend, "threads": torch.get_num_threads()}
        report.start_up_s[backend] = speculator.proposer.status.start_up_seconds
        stopwatch = Stopwatch(speculator.device, backend, clock_without_interpreter(stack))
        race = partial(_race, engines, stopwatch, args.rounds)

        floor = Floor(round.head.weights, args.k, backend, args.quantization)
        kv_heads = round.readers[0].keys.shape[2]
        for num_reqs, context in product(args.batch, args.context):
            timings, bandwidth = race(num_reqs, context, prefill=False)
            floor_ms = floor.bytes(num_reqs * min(context, args.window or context), kv_heads) / bandwidth
            report.cases.append(Case(f"batch {num_reqs}, context {context}", timings, floor_ms))
        if args.prefill:
            report.cases.append(Case(f"prefill of {args.prefill}", race(1, args.prefill, prefill=True)[0], None))
        if args.update:
            report.cases.append(time_update(speculator, stopwatch, args.rounds))
