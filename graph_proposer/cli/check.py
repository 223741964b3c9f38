"""Say whether a draft checkpoint fits its target, and how to cure what does not. Exits with 1 on a fault."""

import argparse

from graph_proposer.methods import METHODS, PREFIX


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("target", metavar="TARGET", help="a folder or a Hugging Face name")
    parser.add_argument("head", metavar="HEAD", nargs="?", help="likewise; leave it out for the target's MTP head")
    parser.add_argument(
        "--method",
        type=lambda name: name.removeprefix(PREFIX),
        choices=METHODS,
        help="the method that you will serve it with; default: told from the checkpoint",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> None:
    from graph_proposer.checkpoint.check import check  # the other commands need none of its imports

    report = check(args.target, args.head, args.method)
    print(report.json() if args.json else report.text())
    if not report.ok:
        raise SystemExit(1)
