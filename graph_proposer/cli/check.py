"""Say whether a draft fits its target, who will run it, and how to cure what is wrong. Exits with 1 on a fault."""

import argparse
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.report import Report
from graph_proposer.cli.arguments import add_pair_arguments
from graph_proposer.engine.commands.environment import keeping_stdout_clean, load_vllm
from graph_proposer.engine.commands.serve_line import ServeLine, prefill_only_setting
from graph_proposer.errors import cause
from graph_proposer.families import PREFIX

USUAL_K = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add_pair_arguments(parser)
    parser.add_argument("--files-only", action="store_true", help="do not ask vLLM, even if it is installed")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> None:
    if args.files_only or find_spec("vllm") is None:
        if args.vllm_flags:
            raise ValueError(f"{args.vllm_flags[0]} is no flag of check's, and vLLM is left out or not installed.")
        report = check_files(args)
        if report.inventory and report.inventory.is_known:
            message = "vLLM was not asked, so the names and shapes of the tensors were not compared."
            report.add(Finding.NOT_INSPECTED, message, "Run this without --files-only, where vLLM is installed.")
    else:
        report = _check_with_vllm(args)
    print(report.json() if args.json else report.text())
    if not report.ok:
        raise SystemExit(1)


def check_files(args: argparse.Namespace) -> Report:
    # The other commands need none of these imports.
    from graph_proposer.checkpoint.source import Source
    from graph_proposer.families.check import check

    name = args.head or args.target
    is_inside = name == args.target and args.head_revision is None
    head = None if is_inside else Source(name, args.head_revision)
    return check(Source(args.target, args.revision), head, args.method)


def _check_with_vllm(args: argparse.Namespace) -> Report:
    with quietly():
        try:
            load_vllm()
        except Exception as error:  # such as another version, or a device's plugin with no driver
            if args.vllm_flags:
                raise ValueError(f"vLLM cannot read its flags here: {cause(error)}") from None
            report = check_files(args)
            message = f"vLLM was not asked whether it serves the pair: {cause(error)}"
            report.add(Finding.NOT_INSPECTED, message, "Run this where the server will run.")
            return report
        line = ServeLine.of(args)
        report = check_files(args)
        if str(line.speculative.get("method") or PREFIX).startswith(PREFIX):
            ask_vllm(line, report)
        else:
            _ask_about_stock(line, report)
    return report


@contextmanager
def quietly() -> Iterator[None]:
    """Silences vLLM's log, since the report says the same."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with keeping_stdout_clean():
            yield
    finally:
        logging.disable(before)


def trained_k(report: Report) -> int | None:
    """Returns the k that a block draft was trained for."""
    k: int | None = report.facts.get("block", {}).get("trained_k")
    return k


def ask_vllm(line: ServeLine, report: Report) -> Any:
    """Turns the report on the files into the engine's. Returns the server's VllmConfig, if it would start."""
    from graph_proposer.engine.config.checkpoint import start_up_reports
    from graph_proposer.engine.meta.verdict import would_start

    if report.family is None or report.is_past_a_limit:
        return None
    speculative = _with_k(line, report) | {"method": f"{PREFIX}{report.family}"}
    try:
        with start_up_reports() as engines:
            try:
                config = line.engine_config(speculative)
            finally:
                for engines_report in engines:
                    _adopt(report, engines_report)
        if any(problem.code == "missing_file" for problem in report.problems):
            return None  # start-up leaves this one to vLLM's loader, which fails on it
        _check_schedule(line, config, report)
        return config if would_start(config, report) else None
    except Exception as error:  # vLLM refuses with many classes
        if not report.refusals:
            _add_refusal(error, line, report)
        return None


def _ask_about_stock(line: ServeLine, report: Report) -> None:
    """Answers for a --speculative-config whose method is vLLM's own. No code of ours runs in such a server."""
    from graph_proposer.engine.meta.verdict import would_start

    if report.family is None or report.is_past_a_limit:
        return
    may_not_load = not report.ok
    report.leave_to_stock()
    method = line.speculative["method"]
    message = f'The method is "{method}", so vLLM drafts without graph-proposer.'
    report.add(Finding.STOCK_METHOD, message, f'Set "method" to "{PREFIX}{method}".')
    if may_not_load:
        return
    try:
        config = line.engine_config(_with_k(line, report))
        _check_schedule(line, config, report)
        would_start(config, report)
    except Exception as error:  # vLLM refuses with many classes
        _add_refusal(error, line, report)


def _with_k(line: ServeLine, report: Report) -> dict[str, Any]:
    modules = report.facts.get("format", {}).get("layers", 1) if report.family == "mtp" else 1
    k = trained_k(report) or (modules if modules > 1 else USUAL_K)  # vLLM wants a multiple of the modules
    return {"num_speculative_tokens": k} | line.speculative


def _check_schedule(line: ServeLine, config: Any, report: Report) -> None:
    key = "num_speculative_tokens_per_batch_size"
    spec = config.speculative_config
    if line.speculative.get(key) and not getattr(spec, key):
        setting = prefill_only_setting(spec) or "an MoE target under data parallelism"
        message = f"vLLM drops {key} for {setting}, and keeps k = {spec.num_speculative_tokens} at every batch size."
        report.add(
            Finding.IGNORED_SCHEDULE, message, 'Remove it, and set "num_speculative_tokens" for your usual batch.'
        )


def _add_refusal(error: Exception, line: ServeLine, report: Report) -> None:
    reasons = [each["msg"].removeprefix("Value error, ") for each in getattr(error, "errors", list)()]
    reason = cause(ValueError(*reasons) if reasons else error)
    report.add(Finding.REFUSED_BY_VLLM, f"vLLM refuses this pair with these flags: {reason}", _cure_for(reason, line))


def _cure_for(reason: str, line: ServeLine) -> str:
    """vLLM names a setting as its config does, or in words. The cure names the flag or the key for it."""
    words = reason.lower().replace(" ", "_")
    keys = re.findall(r"speculator_options\.\w+", reason) or [
        key for key in line.speculative if "_" in key and key in words
    ]
    if keys:
        return f'Change "{keys[0]}" in --speculative-config.'
    if flags := [name for name in vars(line.flags) if "_" in name and name in words]:
        flag = max(flags, key=len).replace("_", "-")
        return f"Set --{flag} as vLLM asks, here and for `vllm serve`."
    if "architecture" in words or "model_type" in words:
        return (
            'Give that checkpoint\'s config.json the "architectures" and "model_type" of a model that vLLM has. '
            "If the checkpoint brings its own code, add --trust-remote-code."
        )
    return "Change the setting that it names, and give check the flags that you will give `vllm serve`."


def _adopt(report: Report, engines: Report) -> None:
    """The engine's check heeds the flags, and so has the last word. Only our search for NaN covers more."""
    problems = list(engines.problems)
    facts = dict(engines.facts)
    if "values" in facts:
        facts |= {topic: report.facts[topic] for topic in ("format", "values") if topic in report.facts}
        if all(problem.code != "not_finite" for problem in problems):
            problems += [replace(each, stops_start_up=False) for each in report.problems if each.code == "not_finite"]
    report.problems = problems
    report.facts = facts
    report.overrides = engines.overrides
    report.inventory = engines.inventory
    report.draft_tokens = engines.draft_tokens
