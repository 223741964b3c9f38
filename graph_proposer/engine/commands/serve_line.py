"""The flags of `vllm serve`, as vLLM's own parser reads them. So dotted flags and YAML files work."""

import argparse
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from graph_proposer.errors import naming_failure
from graph_proposer.families import METHODS, PREFIX

SUFFIX = "suffix"  # the method of stock's that needs no head

_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# The keys of --speculative-config that the commands read before vLLM has checked them.
_TEXT_KEYS = "method", "model", "revision"


@dataclass
class ServeLine:
    """A `vllm serve` command."""

    flags: argparse.Namespace
    speculative: dict[str, Any]  # its --speculative-config

    @staticmethod
    def of(args: argparse.Namespace, *, takes_suffix: bool = False) -> "ServeLine":
        """Parses `args.vllm_flags`. The line and `args` each get what only the other says of the target and head.

        With `takes_suffix`, a line whose method is `suffix` counts as one that names no method.
        """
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
        if takes_suffix and speculative.get("method") == SUFFIX:
            del speculative["method"]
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


def prefill_only_setting(spec: Any) -> str | None:
    """Returns the key of a SpeculativeConfig that keeps its engine from verifying drafts, if one is set."""
    keys = "prefill_context_kv_only", "prefill_skip_draft_verification"  # vLLM 0.35 lacks the second
    return next((key for key in keys if getattr(spec, key, False)), None)


def _check_types(speculative: dict[str, Any]) -> None:
    for key in _TEXT_KEYS:
        if not isinstance(speculative.get(key), str | None):
            raise ValueError(f'"{key}" in --speculative-config must be a string, and is {speculative[key]!r:.40}.')


def _family(method: str | None) -> str | None:
    family = method and ("mtp" if method.endswith("_mtp") else method.removeprefix(PREFIX))
    if family and family not in METHODS:
        raise ValueError(f"graph-proposer has no method for {method!r}. It serves {', '.join(METHODS)}.")
    return family
