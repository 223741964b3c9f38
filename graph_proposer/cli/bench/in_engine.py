"""Our `propose` against the stock speculator's, on the very arguments that a running engine passes."""

import argparse
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from graph_proposer.cli.bench.floor import Floor
from graph_proposer.cli.bench.random_models import save_models
from graph_proposer.cli.bench.report import Case, Report
from graph_proposer.cli.bench.shapes import SHAPES
from graph_proposer.cli.bench.timing import Stopwatch, Timings
from graph_proposer.engine.commands.bench_engine import BenchEngine, HeldStep, Models, Workload
from graph_proposer.families import PREFIX


def bench_in_engine(args: argparse.Namespace, report: Report) -> None:
    with ExitStack() as stack:
        models = _models(args, Path(stack.enter_context(TemporaryDirectory())))
        engine = stack.enter_context(closing(_start(args, models, shortlist=None)))
        backend = engine.state.backend
        engine.capture_stock()
        # A shortlist changes the draft that stock shares with us, so it gets an engine of its own.
        with_shortlist = args.shortlist and stack.enter_context(closing(_start(args, models, str(args.shortlist))))
        report.setup |= {"platform": engine.platform_name, "backend": backend, "threads": torch.get_num_threads()}
        report.start_up_s[backend] = engine.start_up_seconds
        stopwatch = Stopwatch(engine.device, backend, args.rounds)

        def race(workload: Workload) -> Timings[str]:
            def take_turns(step: HeldStep) -> Timings[str]:
                contenders = {f"stock {models.method}": step.stock, PREFIX + models.method: step.ours}
                if not with_shortlist:
                    return stopwatch.take_turns(contenders, [step.reset])
                return with_shortlist.hold(
                    workload,
                    lambda other: stopwatch.take_turns(
                        contenders | {"with the shortlist": other.ours}, [step.reset, other.reset]
                    ),
                )

            return engine.hold(workload, take_turns)

        floor = Floor(engine.state.drafter.dispatcher.round, backend, args.quantization, args.window)
        for num_reqs, context in product(args.batch, args.context):
            timings, bandwidth = race(Workload(num_reqs, context))
            floor_ms = floor.bytes(num_reqs, context) / bandwidth
            report.cases.append(Case(f"batch {num_reqs}, context {context}", timings, floor_ms))
        if args.prefill:
            timings, _ = race(Workload(1, args.prefill, is_prefill=True))
            report.cases.append(Case(f"prefill of {args.prefill}", timings))
        if args.update:
            report.cases.append(_time_update(engine, stopwatch))


def _models(args: argparse.Namespace, folder: Path) -> Models:
    if args.model:
        return Models(args.model, args.head, args.method)
    shape = SHAPES[args.shape]._replace(method=args.method)
    target, head = save_models(shape, getattr(torch, args.stored), args.max_model_len[0], folder)
    return Models(str(target), str(head), args.method, target_has_weights=(target / "model.safetensors").exists())


def _start(args: argparse.Namespace, models: Models, shortlist: str | None) -> BenchEngine:
    options = {
        "backend": args.backend[0],
        "buckets": [1, *args.batch] if args.prefill else args.batch,
        "quantization": args.quantization,
        "window": args.window,
        "shortlist": shortlist,
    }
    # All of a batch's prompts go in one step, so that its requests then decode together.
    tokens_of_a_batch = max(args.batch) * max(*args.context, args.k + 1)
    return BenchEngine(
        models,
        options,
        dtype=args.dtype,
        k=args.k,
        batch_sizes=args.batch,
        max_model_len=args.max_model_len[0],
        max_num_batched_tokens=max(tokens_of_a_batch, args.prefill or 0),
    )


@torch.inference_mode()
def _time_update(engine: BenchEngine, stopwatch: Stopwatch) -> Case:
    """Times vLLM's load of the draft's weights, and the refresh of our copies that follows one."""
    heads = engine.state.heads

    def refresh() -> None:
        if not heads.have_moved():
            heads.refresh()

    timings, _ = stopwatch.take_turns({"load_weights": engine.weight_loader(), "our refresh": refresh})
    return Case("update of the draft", timings)
