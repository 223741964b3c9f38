"""Time our `propose` and the stock speculator's in turns, inside vLLM. Without vLLM, compare backends instead."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from graph_proposer.cli.arguments import count
from graph_proposer.cli.bench.bare import bench_bare
from graph_proposer.cli.bench.report import Report
from graph_proposer.cli.bench.shapes import SHAPES
from graph_proposer.cli.output_files import check_chart, check_output, write_whole
from graph_proposer.engine.commands.environment import load_vllm, needs_host_platform, prepare_to_measure
from graph_proposer.families import METHODS, PREFIX
from graph_proposer.host import clock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--shape", choices=SHAPES, default="small", help="a draft with random weights")
    what.add_argument("--model", help="your own target; needs --head")
    parser.add_argument("--head", help="your own draft")
    parser.add_argument(
        "--method", type=lambda name: name.removeprefix(PREFIX), choices=METHODS, help="the --head's or the --shape's"
    )
    parser.add_argument("--stored", choices=["bfloat16", "float32"], default="bfloat16", help="a --shape's checkpoint")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 where native")
    parser.add_argument("-k", type=count, default=3, help="draft tokens a round")
    parser.add_argument("--batch", type=count, nargs="+", default=[1, 8], help="batch sizes; each gets a graph")
    parser.add_argument("--context", type=count, nargs="+", default=[200], help="context lengths")
    parser.add_argument("--prefill", type=count, help="also time a prompt of this many tokens; needs vLLM")
    parser.add_argument("--max-model-len", type=count, nargs="+", help="several only with --bare")
    parser.add_argument("--backend", nargs="+", default=["auto"], help="several only with --bare, which adds eager")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--window", type=count)
    parser.add_argument("--shortlist", type=Path, help="also time an engine with this list; both are loaded at once")
    parser.add_argument("--lookup", action="store_true", help="also time lookup's search; only with --bare")
    parser.add_argument("--update", action="store_true", help="also time an update of a --shape's weights; needs vLLM")
    parser.add_argument("--rounds", type=count, default=21, help="turns for each contender")
    parser.add_argument("--cpu-time", action="store_true", help="time one thread by its CPU time, on a busy machine")
    parser.add_argument("--bare", action="store_true", help="leave vLLM out even if it is installed")
    parser.add_argument("--json", type=Path, help="write the report here too")
    parser.add_argument("--chart", type=Path, help="draw it here, as .svg or .png; needs matplotlib")


def _check(args: argparse.Namespace) -> None:
    """Refuses whatever would otherwise fail after minutes of measuring."""
    if bool(args.model) != bool(args.head):
        raise ValueError("--model and --head go together.")
    if args.bare and args.method != "eagle3":
        raise ValueError(f"Only EAGLE-3 goes with --bare. The method {args.method} needs vLLM.")
    if args.bare and (args.model or args.prefill or args.shortlist):
        raise ValueError("--model, --prefill and --shortlist need vLLM, and do not go with --bare.")
    if args.update and (args.bare or args.model):
        raise ValueError("--update needs vLLM and a --shape.")
    if args.lookup and not args.bare:
        raise ValueError("--lookup goes with --bare.")
    if args.shortlist and not args.shortlist.is_file():
        raise ValueError(f"There is no file {str(args.shortlist)!r}.")
    if not args.bare and (len(args.max_model_len) > 1 or len(args.backend) > 1):
        raise ValueError("An engine has one --backend and one --max-model-len. Add --bare to compare several.")
    if min(args.max_model_len) < _length_needed(args):
        raise ValueError(f"--max-model-len must be at least {_length_needed(args)} for these contexts.")
    check_chart(args.chart, others=[args.shortlist, args.json])
    check_output(args.json, others=[args.shortlist])


def _length_needed(args: argparse.Namespace) -> int:
    return int(max(*args.context, args.prefill or 0) + 4 * (args.k + 1))


def run(args: argparse.Namespace) -> None:
    args.bare = args.bare or find_spec("vllm") is None
    args.method = args.method or SHAPES[args.shape].method
    args.max_model_len = args.max_model_len or [max(512, _length_needed(args))]
    _check(args)
    has_accelerator = torch.accelerator.is_available()
    is_native = has_accelerator or any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "bf16"))
    args.dtype = args.dtype or ("bfloat16" if is_native else "float32")

    if args.cpu_time:
        if has_accelerator or torch.get_num_threads() > 1:
            raise ValueError("--cpu-time needs all the work on one thread of a CPU. Set OMP_NUM_THREADS=1.")
        clock.count_cpu_time()

    report = Report.describing(args)
    if args.bare:
        bench_bare(args, report)
    else:
        if needs_host_platform():
            os.environ.update(GRAPH_PROPOSER_HOST="1", TRITON_INTERPRET="1")
        if not has_accelerator:
            os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or vLLM would use one
        prepare_to_measure()
        load_vllm()
        from graph_proposer.cli.bench.in_engine import bench_in_engine

        bench_in_engine(args, report)

    print(report.table())
    if args.json:
        write_whole(args.json, report.json().encode())
    if args.chart:
        report.draw(args.chart)
