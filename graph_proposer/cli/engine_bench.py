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
from typing import Any

import torch
from vllm import LLM, SamplingParams

from graph_proposer.cli.report import Case, Report
from graph_proposer.cli.shapes import SHAPES, save_models
from graph_proposer.cli.timing import Floor, Stopwatch, Timing
from graph_proposer.serving.lifecycle import HandedOver
from graph_proposer.swap import swapped


def _clock_without_interpreter(stack: ExitStack) -> Callable[[], float]:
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


def _start_engine(args: argparse.Namespace, folder: Path) -> Any:
    options = {
        "backend": args.backend[0],
        "buckets": args.batch,
        "quantization": args.quantization,
        "window": args.window,
    }
    speculative = {"method": f"graph_{args.method}", "num_speculative_tokens": args.k, "speculator_options": options}
    if args.prefill:
        options["buckets"] = [1, *args.batch]
    model, head, random_target = args.model, args.head, {}
    if model is None:
        model, head = save_models(SHAPES[args.shape], getattr(torch, args.stored), folder, args.max_model_len[0])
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


def _race(
    llm: Any, speculator: Any, stopwatch: Stopwatch, rounds: int, num_reqs: int, length: int, prefill: bool
) -> tuple[dict[str, Timing], float]:
    """Runs requests until the wanted step comes, and there repeats `propose` on both speculators."""
    ours = speculator.propose
    results: list[tuple[dict[str, Timing], float]] = []

    def intercept(batch: Any, metadata: Any, slots: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        arguments = batch, metadata, slots, *args
        if not results and batch.num_reqs == num_reqs and batch.has_prefill == prefill:
            saved = [(tensor, tensor.clone()) for tensor in slots.values()]  # stock's later steps overwrite them
            proposes = {f"stock {speculator.method}": speculator.stock.propose, f"graph_{speculator.method}": ours}
            contenders = {name: partial(propose, *arguments, **kwargs) for name, propose in proposes.items()}
            results.append(stopwatch.take_turns(contenders, rounds, lambda: [a.copy_(b) for a, b in saved]))
        return ours(*arguments, **kwargs)

    prompts = [
        {"prompt_token_ids": random.Random(row).choices(range(speculator.vocab_size), k=length)}
        for row in range(num_reqs)
    ]
    settings = SamplingParams(temperature=0, ignore_eos=True, max_tokens=2 * speculator.num_speculative_steps + 3)
    with swapped(speculator, "propose", intercept):
        llm.generate(prompts, settings, use_tqdm=False)
    if not results:
        raise ValueError(f"The engine never ran {num_reqs} requests of {length} tokens at once. Try fewer or shorter.")
    return results[0]


def bench_engine(args: argparse.Namespace, report: Report) -> None:
    from graph_proposer.serving.drafters.graph import GraphDrafter  # once the platform has been chosen

    with ExitStack() as stack:
        # A server captures only the graphs that it will use. Here stock runs too, and must have its own.
        stack.enter_context(swapped(GraphDrafter, "stock_needs_graphs", True))
        llm = _start_engine(args, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        (speculator,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
        if isinstance(state := speculator.lifecycle.state, HandedOver):
            raise ValueError(f"There is nothing to compare: the round does not serve {state.reason}.")
        backend, round = state.backend, state.drafter.dispatcher.round
        report.setup |= {"backend": backend, "threads": torch.get_num_threads()}
        report.start_up_s[backend] = speculator.status.start_up_seconds
        stopwatch = Stopwatch(speculator.device, backend, _clock_without_interpreter(stack))
        race = partial(_race, llm, speculator, stopwatch, args.rounds)

        floor = Floor(round.head.weights, args.k, backend, args.quantization)
        kv_heads = round.readers[0].keys.shape[2]
        for num_reqs, context in product(args.batch, args.context):
            timings, bandwidth = race(num_reqs, context, prefill=False)
            floor_ms = floor.bytes(num_reqs * min(context, args.window or context), kv_heads) / bandwidth
            report.cases.append(Case(f"batch {num_reqs}, context {context}", timings, floor_ms))
        if args.prefill:
            report.cases.append(Case(f"prefill of {args.prefill}", race(1, args.prefill, prefill=True)[0], None))
