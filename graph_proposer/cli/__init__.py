"""The `graph-proposer` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = _parse(argv)
        args.run(args)
    except (ValueError, OSError) as error:
        _stop(str(error), status=1)
    except MemoryError:
        _stop("The machine ran out of memory.", status=1)
    except KeyboardInterrupt:
        _stop("Interrupted.", status=128 + signal.SIGINT)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # These import torch, which takes seconds. Ctrl-C in that time must reach main's handler too.
    from graph_proposer.cli import bench, check, shortlist, tune
    from graph_proposer.cli.arguments import parse_arguments

    parser = argparse.ArgumentParser(prog="graph-proposer")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('graph-proposer')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check.add_arguments(commands.add_parser("check", help="check a head against its target", description=check.__doc__))
    tune.add_arguments(commands.add_parser("tune", help="find the fastest setting", description=tune.__doc__))
    bench.add_arguments(commands.add_parser("bench", help="time a draft round", description=bench.__doc__))
    shortlist.add_arguments(
        commands.add_parser("shortlist", help="list a draft's tokens", description=shortlist.__doc__)
    )
    return parse_arguments(parser, argv)


def _stop(message: str, status: int) -> NoReturn:
    print(f"graph-proposer: {message}", file=sys.stderr)
    raise SystemExit(status)
