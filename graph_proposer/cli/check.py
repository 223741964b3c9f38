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
    parser.add_argument("--revision", help="the target's branch, tag or commit, and that of a head inside it")
    parser.add_argument("--head-revision", help="the same for HEAD")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> None:
    # The other commands need none of these imports.
    from graph_proposer.checkpoint.check import check
    from graph_proposer.checkpoint.source import Source

    name = args.head or args.target
    is_inside = name == args.target and args.head_revision is None
    head = None if is_inside else Source(name, args.head_revision)
    report = check(Source(args.target, args.revision), head, args.method)
    print(report.json() if args.json else report.text())
    if not report.ok:
        raise SystemExit(1)
