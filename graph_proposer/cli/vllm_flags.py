"""The flags of `vllm serve`, after a command's own arguments. vLLM parses them, so dotted flags and YAML work."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from graph_proposer.errors import cause
from graph_proposer.methods import METHODS, PREFIX

_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# The keys of --speculative-config that the commands read before vLLM has checked them.
_TEXT_KEYS = "method", "model", "revision"


def add_pair_arguments(parser: argparse.ArgumentParser) -> None:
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


def choose_platform() -> None:
    """Call before vLLM is imported. With no accelerator it would find no platform at all."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not torch.accelerator.is_available() and find_spec("vllm_ascend") is None:
        os.environ.setdefault("GRAPH_PROPOSER_HOST", "1")


@contextmanager
def keeping_stdout_clean() -> Iterator[None]:
    """vLLM, its workers and their native libraries all log there."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def naming_failure(what: str) -> Iterator[None]:
    """vLLM refuses bad settings with exceptions of many classes. The command prints a ValueError as one line."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}: {cause(error)}") from error


@dataclass
class ServeLine:
    """A `vllm serve` command."""

    flags: argparse.Namespace
    speculative: dict[str, Any]  # its --speculative-config

    @staticmethod
    def of(args: argparse.Namespace) -> "ServeLine":
        """Completes the command's own arguments from vLLM's flags, and those from them."""
        from vllm.entrypoints.common.cli_args import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser(prog="graph-proposer", usage=argparse.SUPPRESS)
        parser.add_argument("command")
        with naming_failure("vLLM cannot read its flags"):
            flags = make_arg_parser(parser).parse_args(["serve", args.target, *args.vllm_flags])
        flags.model = args.target
        flags.revision = args.revision = args.revision or flags.revision

        given = {} if flags.speculative_config is None else flags.speculative_config
        if not isinstance(given, dict):
            raise ValueError(f"--speculative-config must be a JSON object, and is {given!r:.40}.")
        speculative = {key.replace("-", "_"): value for key, value in given.items()}
        for flag, key in _SHORTHANDS.items():
            if getattr(flags, flag) is not None and key not in given:  # vLLM refuses one that is given both ways
                speculative[key] = getattr(flags, flag)
                setattr(flags, flag, None)
        _check_types(speculative)
        args.head = args.head or speculative.get("model")
        args.head_revision = args.head_revision or speculative.get("revision")
        args.method = args.method or _family(speculative.get("method"))
        head = {"model": args.head, "revision": args.head_revision}
        return ServeLine(flags, speculative | {key: value for key, value in head.items() if value})

    def engine_config(self, speculative: dict[str, Any], **changes: Any) -> Any:
        """The VllmConfig of that server, with another --speculative-config."""
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        flags = argparse.Namespace(**deepcopy(vars(self.flags) | changes | {"speculative_config": speculative}))
        return AsyncEngineArgs.from_cli_args(flags).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _check_types(speculative: dict[str, Any]) -> None:
    for key in _TEXT_KEYS:
        if not isinstance(speculative.get(key), str | None):
            raise ValueError(f'"{key}" in --speculative-config must be a string, and is {speculative[key]!r:.40}.')


def _family(method: str | None) -> str | None:
    family = method and ("mtp" if method.endswith("_mtp") else method.removeprefix(PREFIX))
    if family and family not in METHODS:
        raise ValueError(f"graph-proposer has no method for {method!r}. It serves {', '.join(METHODS)}.")
    return family
