"""The arguments that commands share. Numbers are checked here, so that a bad one fails before minutes of work."""

import argparse
import math
import sys
from collections.abc import Sequence

from graph_proposer.families import METHODS, PREFIX


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def add_pair_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds those that name a target and its head. The flags of `vllm serve` may follow them."""
    parser.set_defaults(vllm_flags=[])
    parser.epilog = "Any flags of `vllm serve` may follow, --speculative-config and --config among them."
    parser.add_argument("target", metavar="TARGET", help="a folder or a Hugging Face name")
    parser.add_argument("head", metavar="HEAD", nargs="?", help="likewise; leave it out for the target's MTP head")
    parser.add_argument(
        "--method",
        type=lambda name: name.removeprefix(PREFIX),
        choices=METHODS,
        help="the method that you will serve it with; default: told from the checkpoint",
    )
    parser.add_argument("--revision", help="the target's branch, tag or commit, and that of a head inside it")
    parser.add_argument("--head-revision", help="the same for HEAD")


def parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Leaves what a command does not know in `vllm_flags`, if it takes those."""
    words = list(sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_args(words)
    if "vllm_flags" not in args:
        return parser.parse_args(words)
    first = next((i for i, word in enumerate(words) if word.startswith("-") and word in (*rest, args.head)), None)
    if first is None:
        return parser.parse_args(words)
    # An empty HEAD, or else argparse would take the value of one of vLLM's flags for it.
    args, rest = parser.parse_known_args([*words[:first], "", *words[first:]])
    if not args.target:
        parser.error(f"TARGET and HEAD come before vLLM's flags, such as {words[first]}")
    args.head, args.vllm_flags = args.head or None, rest if rest[0] else rest[1:]
    return args
