"""Measure on your prompts whether speculation pays, and print the --speculative-config with the best k."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from graph_proposer.cli.arguments import add_pair_arguments, count, temperature
from graph_proposer.cli.check import ask_vllm, check_files, quietly, trained_k
from graph_proposer.cli.output_files import check_chart
from graph_proposer.cli.tune.output import as_json, as_text, draw
from graph_proposer.cli.tune.prompts import read_prompts
from graph_proposer.engine.commands.environment import keeping_stdout_clean, load_vllm, prepare_to_measure
from graph_proposer.engine.commands.serve_line import ServeLine
from graph_proposer.engine.commands.server import Server

USUAL_K = 6  # which suits an MTP head of two or three modules too


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_pair_arguments(parser)
    parser.add_argument("--prompts", type=Path, required=True, metavar="FILE", help="a prompt a line, or JSON records")
    parser.add_argument("--num-prompts", type=count, default=64, help="how many to take, spread over the file")
    parser.add_argument("--max-tokens", type=count, default=256, help="the longest answer")
    parser.add_argument("--temperature", type=temperature, help="for a request that sets none; default: the server's")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "-k", type=count, help=f"the largest to try; default: num_speculative_tokens, a block draft's own, or {USUAL_K}"
    )
    parser.add_argument("--batch", type=count, nargs="+", help="batch sizes; default: 1, 4, 16 ... --max-num-seqs")
    parser.add_argument("--turns", type=count, default=5, help="timings of each k at each batch size")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--chart", type=Path, help="also draw it here, as .svg or .png; needs matplotlib")


def run(args: argparse.Namespace) -> None:
    if find_spec("vllm") is None:
        raise ValueError("tune runs the model, and so needs vLLM.")
    check_chart(args.chart, others=[args.prompts])
    sample = read_prompts(args.prompts, args.num_prompts)

    prepare_to_measure()
    with quietly():
        load_vllm()
        line = ServeLine.of(args)
        checked = check_files(args)
        k = args.k or line.speculative.get("num_speculative_tokens") or trained_k(checked) or USUAL_K
        line.speculative |= {"num_speculative_tokens": k}
        line.speculative.pop("num_speculative_tokens_per_batch_size", None)  # which is what we are to find
        config = ask_vllm(line, checked)
    if config is None:
        raise ValueError("\n".join(str(problem) for problem in checked.problems if problem.severity == "fault"))
    for problem in checked.problems:  # the engine's own log is too quiet to show them
        print(f"{problem.severity.upper()}: {problem}", file=sys.stderr)

    from graph_proposer.cli.tune.measure import measure  # which imports vLLM

    with keeping_stdout_clean():
        result = measure(args, Server(line, config), sample)
    print(as_json(result) if args.json else as_text(result))
    if args.chart:
        draw(result, args.chart)
