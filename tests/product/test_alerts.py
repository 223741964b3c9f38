"""The alert rules in examples/monitoring, evaluated by Prometheus's own `promtool`."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.examples import MONITORING

VLLM, OURS = "vllm:spec_decode_num", "graph_proposer"
CHANGE, END = 180, 240  # minutes. Every server is sound until the change, and a sample is a minute
EDITS, CHAT = 0.9, 0.35  # the shares of first drafts that are accepted


def counter(before, after, *, change=CHANGE, start="old"):
    """Rates are per second. A server is `old`, or else it is `restarted` or `new` at the change."""
    past = f"_x{change}" if start == "new" else f"0+{60 * before}x{change - 1}"
    return f"{past} {60 * before * change if start == 'old' else 0}+{60 * after}x{END - change}"


def vllm_series(*, was=0.6, share=None, drafts=100, **history):
    share = was if share is None else share
    return {
        (f"{VLLM}_drafts_total", 'engine="0"'): counter(100, drafts, **history),
        (f"{VLLM}_verified_tokens_per_pos_total", 'position="0"'): counter(100, drafts, **history),
        (f"{VLLM}_accepted_tokens_per_pos_total", 'position="0"'): counter(100 * was, drafts * share, **history),
    }


def our_series(*, check="passed", mismatches=0, replays=50, eager=("oversize_batch", 1)):
    return {
        (f"{OURS}_self_check", f'result="{check}"'): f"1x{END}",
        (f"{OURS}_audits_total", 'result="mismatch"'): f"0x9 {mismatches}x{END - 10}",
        (f"{OURS}_audits_total", 'result="passed"'): counter(1, 1),
        (f"{OURS}_captures_total", 'engine="0"'): f"2x{END}",
        (f"{OURS}_fallbacks_total", f'reason="{eager[0]}",engine="0"'): counter(0, eager[1]),
        (f"{OURS}_fallbacks_total", 'reason="prefill",engine="0"'): counter(40, 40),
        **{
            (f"{OURS}_replays_total", f'bucket="{size}",engine="0"'): counter(replays / 2, replays / 2)
            for size in (1, 4)
            if replays
        },
    }


def target(*, up=1):
    return {("up", 'drafter="graph-proposer"'): f"1x{CHANGE - 1} {up}x{END - CHANGE}"}


def ours(**changes):
    return target() | vllm_series() | our_series(**changes)


def accepting(**changes):
    present = f"_x{CHANGE} 1x{END - CHANGE}" if changes.get("start") == "new" else f"1x{END}"
    return dict.fromkeys([*target(), (f"{OURS}_captures_total", 'engine="0"')], present) | vllm_series(**changes)


def stock(**changes):
    return {("up", ""): f"1x{END}"} | vllm_series(**changes)


# A fleet's servers, and the alerts that it must fire at some time. A number is the server that an alert must name.
FLEETS = {
    "sound": ([ours(), ours(), stock()], []),
    "handed over": ([ours(check="not_run", replays=0, eager=("no_graphs", 0))], []),
    "idle": ([accepting(drafts=0), ours(eager=("oversize_batch", 0))], []),
    "few drafts": ([accepting(drafts=0.5, share=0.05, start="new"), stock()], []),
    "a little lower": ([accepting(share=0.5, start="restarted"), stock()], []),
    "a sound canary": ([accepting(drafts=5, start="new"), stock(), stock()], []),
    "a sound first replica": ([accepting(share=CHAT, start="new")], []),
    "edits to chat": ([accepting(was=EDITS, share=CHAT), stock(was=EDITS, share=CHAT)], []),
    "chat to edits": ([accepting(was=CHAT, share=EDITS), stock(was=CHAT, share=EDITS)], []),
    "edits to chat, alone": ([accepting(was=EDITS, share=CHAT)], []),
    "edits to chat, one server first": (
        [accepting(was=EDITS, share=CHAT, change=CHANGE - 10), accepting(was=EDITS, share=CHAT)],
        [],
    ),
    "edits to chat, with more servers": (
        [accepting(was=EDITS, share=CHAT), *[accepting(share=CHAT, start="new")] * 2],
        [],
    ),
    "stepped down": ([ours(check="stepped_down")], [("SteppedDown", 0)]),
    "failed": ([ours(check="failed")], [("SteppedDown", 0)]),
    "retired": ([ours(), ours(mismatches=1)], [("GraphRetired", 1)]),
    "oversize": ([ours(eager=("oversize_batch", 8))], [("EagerRounds", 0)]),
    "no graphs": ([ours(eager=("no_graphs", 50), replays=0)], [("EagerRounds", 0)]),
    "a canary that accepts nothing": (
        [stock(), stock(), accepting(drafts=5, share=0, start="new")],
        [("AcceptanceLow", 2), ("BelowPeers", 2)],
    ),
    "a canary that accepts half": ([stock(), accepting(drafts=5, share=0.3, start="new")], [("BelowPeers", 1)]),
    "a first replica at 0.1%": ([accepting(share=0.001, start="new")], [("AcceptanceLow", 0)]),
    "a worse rollout": ([accepting(share=0.4, start="restarted")] * 2, [("AcceptanceFell", None)]),
    "a bad weight update": ([accepting(was=EDITS, share=0.15)] * 2, [("AcceptanceFell", None)]),
    "no series of ours": ([stock(), target() | vllm_series()], [("MetricsMissing", 1)]),
    "no series of vLLM's": ([our_series()], [("MetricsMissing", 0)]),
    "a headless engine": ([ours() | {(f"{VLLM}_drafts_total", 'engine="1"'): counter(9, 9)}], [("MetricsMissing", 0)]),
    "down": ([target(up=0)], [("MetricsMissing", 0)]),
}


def subject(fleet, index):
    return f'model_name="{fleet}"' if index is None else f'instance="{fleet} {index}"'


def promtool(*command):
    run = subprocess.run(["promtool", *command], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_every_alert_has_a_fleet_that_fires_it():
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    fired = {f"GraphProposer{alert}" for _, alerts in FLEETS.values() for alert, _ in alerts}
    assert {rule["alert"] for rule in group["rules"] if "alert" in rule} == fired


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_fleet_fires_its_own_alerts_and_never_another(tmp_path):
    """One Prometheus sees all the fleets. Each serves a model of its own."""
    series = [
        {"series": f'{name}{{model_name="{fleet}",instance="{fleet} {index}",{labels}}}', "values": values}
        for fleet, (servers, _) in FLEETS.items()
        for index, server in enumerate(servers)
        for (name, labels), values in server.items()
    ]
    expected = [
        {"labels": f'{{alertname="GraphProposer{alert}",{subject(fleet, index)}}}', "value": 1}
        for fleet, (_, alerts) in FLEETS.items()
        for alert, index in alerts
    ]
    query = f"""
        max by (alertname, instance) (max_over_time(ALERTS{{alertstate="firing",instance!=""}}[{END}m]))
        or max by (alertname, model_name) (max_over_time(ALERTS{{alertstate="firing",instance=""}}[{END}m]))
    """
    test = {
        "input_series": series,
        "promql_expr_test": [{"expr": query, "eval_time": f"{END}m", "exp_samples": expected}],
        "interval": "1m",
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")
    promtool("check", "config", MONITORING / "prometheus.yml")
