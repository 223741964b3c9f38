"""The `graph-proposer` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from graph_proposer.cli import bench, check, shortlist, tune
from graph_proposer.cli.vllm_flags import parse_arguments


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="graph-proposer")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('graph-proposer')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check.add_arguments(commands.add_parser("check", help="check a head against its target", description=check.__doc__))
    tune.add_arguments(commands.add_parser("tune", help="find the k that pays", description=tune.__doc__))
    bench.add_arguments(commands.add_parser("bench", help="time a draft round", description=bench.__doc__))
    shortlist.add_arguments(
        commands.add_parser("shortlist", help="list a draft's tokens", description=shortlist.__doc__)
    )
    args = parse_arguments(parser, argv)
    try:
        args.run(args)
    except (ValueError, OSError) as error:
        parser.exit(1, f"graph-proposer: {error}\n")
