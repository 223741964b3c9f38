"""Find on your prompts the fastest way to speculate, ours or stock's, and print its --speculative-config."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from graph_proposer.cli.arguments import add_pair_arguments, count, temperature
from graph_proposer.cli.check import quietly
from graph_proposer.cli.output_files import check_chart
from graph_proposer.cli.tune.output import as_json, as_text, draw
from graph_proposer.cli.tune.prompts import read_prompts
from graph_proposer.engine.commands.environment import keeping_stdout_clean, load_vllm, prepare_to_measure


def percent(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 100")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_pair_arguments(parser)
    parser.add_argument(
        "--prompts",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="a prompt a line, or JSON records; repeat it for each kind of traffic",
    )
    parser.add_argument("--num-prompts", type=count, default=64, help="how many to take, spread over the kinds")
    parser.add_argument("--max-tokens", type=count, default=256, help="the longest answer")
    parser.add_argument("--temperature", type=temperature, help="for a request that sets none; default: the server's")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "-k", type=count, help="the largest to try; default: num_speculative_tokens, or 31 (Ascend: 15)"
    )
    parser.add_argument("--batch", type=count, nargs="+", help="batch sizes; default: 1, 4, 16 ... --max-num-seqs")
    parser.add_argument("--turns", type=count, default=5, help="timings of each k at each batch size")
    parser.add_argument(
        "--max-loss",
        type=percent,
        default=3,
        metavar="PERCENT",
        help="of its speed, that a kind of traffic may give up for the mix; default: 3",
    )
    parser.add_argument("--no-rivals", action="store_true", help="do not try stock's methods, which saves two engines")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--chart", type=Path, help="also draw it here, as .svg or .png; needs matplotlib")


def run(args: argparse.Namespace) -> None:
    if find_spec("vllm") is None:
        raise ValueError("tune runs the model, and so needs vLLM.")
    check_chart(args.chart, others=args.prompts)
    sample = read_prompts(args.prompts, args.num_prompts)

    prepare_to_measure()
    with quietly():
        load_vllm()
        # These import vLLM.
        from graph_proposer.cli.tune.entrants import read_entrants
        from graph_proposer.cli.tune.measure import Contest

        entrants = read_entrants(args)
    for problem in entrants.problems:  # the engine's own log is too quiet to show them
        print(f"{problem.severity.upper()}: {problem}", file=sys.stderr)

    with keeping_stdout_clean():
        result = Contest(args, entrants.server, sample).run(entrants.space, entrants.suffix)
    print(as_json(result) if args.json else as_text(result))
    if args.chart:
        draw(result, args.chart)
