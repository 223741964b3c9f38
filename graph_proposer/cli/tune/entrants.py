"""Reads from the operator's flags what `tune` is to compare, and checks it before any engine starts."""

import argparse
from dataclasses import dataclass, replace

from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Problem
from graph_proposer.cli.check import ask_vllm, check_files, trained_k
from graph_proposer.cli.tune.contender import Speculative
from graph_proposer.cli.tune.search import Space
from graph_proposer.engine.commands.serve_line import SUFFIX, ServeLine
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.tune_engine import devices_largest_k
from graph_proposer.errors import naming_failure

USUAL_K = 31


@dataclass(frozen=True)
class Entrants:
    server: Server  # with the widest setting of our method, or with `suffix` if there is no head
    space: Space | None  # None if there is no head
    suffix: Speculative
    problems: list[Problem]  # that the check found, and that do not stop the server


def read_entrants(args: argparse.Namespace) -> Entrants:
    line = ServeLine.of(args, takes_suffix=True)
    given = line.speculative
    given.pop("num_speculative_tokens_per_batch_size", None)  # which is what we are to find
    given_k = _given_k(args.k or given.get("num_speculative_tokens"))
    usual_k = devices_largest_k() or USUAL_K
    suffix: Speculative = {"method": SUFFIX, "num_speculative_tokens": given_k or usual_k}
    suffix |= {key: given.pop(key) for key in list(given) if key.startswith("suffix_")}
    if given.get("enable_adaptive_verification"):
        suffix["enable_adaptive_verification"] = given["enable_adaptive_verification"]

    checked = check_files(args)
    if not (args.head or args.method) and any(each.finding is Finding.NO_MTP_HEAD for each in checked.problems):
        with naming_failure("vLLM refuses suffix with these flags"):
            config = line.engine_config(suffix)
        return Entrants(Server(replace(line, speculative=suffix), config), None, suffix, [])

    modules = checked.facts.get("format", {}).get("layers", 1) if checked.family == "mtp" else 1
    if not isinstance(options := given.get("speculator_options") or {}, dict):
        raise ValueError(f"speculator_options must be a JSON object, and is {options!r:.40}.")
    space = Space.of(options, given_k, usual_k=usual_k, trained_k=trained_k(checked), modules=max(1, modules))
    given |= {"num_speculative_tokens": space.k, "speculator_options": space.options_of(space.widest)}
    config = ask_vllm(line, checked)
    if config is None:
        raise ValueError("\n".join(str(problem) for problem in checked.problems if problem.severity == "fault"))
    return Entrants(Server(line, config), space, suffix, checked.problems)


def _given_k(value: object) -> int | None:
    """From a dotted flag or YAML, a number may come as text."""
    if value is None:
        return None
    if not str(value).isdecimal() or (k := int(str(value))) < 1:
        raise ValueError(f"num_speculative_tokens must be a positive whole number, and is {value!r:.40}.")
    if (limit := devices_largest_k()) and k > limit:
        raise ValueError(f"k is {k}, and the limit on this device is {limit}.")
    return k
