"""The alert rules in examples/monitoring, evaluated by Prometheus's own `promtool`."""

import json
import shutil
import subprocess

import pytest
import yaml

from tests.support.examples import MONITORING

VLLM, OURS = "vllm:spec_decode_num", "graph_proposer"


def rates(before, after=None):
    """Per second, for two hours and then for one. A sample is a minute."""
    after = before if after is None else after
    return f"0+{60 * before}x119 {7200 * before}+{60 * after}x60"


def server(model, *, check="passed", mismatches=0, replays=50, eager=("oversize_batch", 1), drafts=100, share=0.6):
    """It was sound for two hours, with 0.6 of the first drafts accepted."""
    series = [
        (f"{OURS}_self_check", f'result="{check}"', "1x180"),
        (f"{OURS}_audits_total", 'result="mismatch"', f"0x9 {mismatches}x170"),
        (f"{OURS}_audits_total", 'result="passed"', rates(1)),
        (f"{OURS}_captures_total", "", "2x180"),
        (f"{OURS}_fallbacks_total", f'reason="{eager[0]}"', rates(0, eager[1])),
        (f"{OURS}_fallbacks_total", 'reason="prefill"', rates(40)),
        (f"{VLLM}_drafts_total", "", rates(100, drafts)),
        (f"{VLLM}_verified_tokens_per_pos_total", 'position="0"', rates(100, drafts)),
        (f"{VLLM}_accepted_tokens_per_pos_total", 'position="0"', rates(60, drafts * share)),
        *[(f"{OURS}_replays_total", f'bucket="{size}"', rates(replays / 2)) for size in (1, 4) if replays],
    ]
    return [{"series": f'{name}{{model_name="{model}",{more}}}', "values": values} for name, more, values in series]


# Model -> the one alert that it must fire, and how it differs from a sound one.
SERVERS = {
    "sound": (None, {}),
    "handed over": (None, {"check": "not_run", "replays": 0, "eager": ("no_graphs", 0)}),
    "idle": (None, {"drafts": 0, "eager": ("oversize_batch", 0)}),
    "few drafts": (None, {"drafts": 0.5, "share": 0.1}),
    "a little lower": (None, {"share": 0.5}),
    "stepped down": ("SteppedDown", {"check": "stepped_down"}),
    "failed": ("SteppedDown", {"check": "failed"}),
    "retired": ("GraphRetired", {"mismatches": 1}),
    "oversize": ("EagerRounds", {"eager": ("oversize_batch", 8)}),
    "no graphs": ("EagerRounds", {"eager": ("no_graphs", 50), "replays": 0}),
    "fell": ("AcceptanceFell", {"share": 0.4}),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_for_its_cause_alone(tmp_path):
    alerts = {model: f"GraphProposer{alert}" for model, (alert, _) in SERVERS.items() if alert}
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == set(alerts.values())
    firing = [
        {"labels": f'{{alertname="{alert}",model_name="{model}"}}', "value": 1} for model, alert in alerts.items()
    ]
    query = 'count by (alertname, model_name) (ALERTS{alertstate="firing"})'
    test = {
        "input_series": [series for model, (_, changes) in SERVERS.items() for series in server(model, **changes)],
        "promql_expr_test": [{"expr": query, "eval_time": "160m", "exp_samples": firing}],
        "interval": "1m",
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]}))
    for command in (["test", "rules", tmp_path / "test.yml"], ["check", "config", MONITORING / "prometheus.yml"]):
        run = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
