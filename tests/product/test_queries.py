"""The manual's PromQL, evaluated by Prometheus's own `promtool` (Debian's package `prometheus`)."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from graph_proposer.round.counts import COUNTERS, GAUGES

MANUAL = Path(__file__).parents[2] / "docs" / "monitoring.md"
A, B = 'model_name="a",engine="0"', 'model_name="b",engine="0"'
A1 = 'model_name="a",engine="1"'
VLLM = "vllm:spec_decode_num"


def per_second(rate):
    return f"0+{60 * rate}x10"


# Model a's k varies: one draft in ten is longer than 1. Its second engine is not counted. Model b is sound and idle.
SERIES = {
    f"{VLLM}_drafts_total{{{A}}}": per_second(1000),
    f"{VLLM}_drafts_total{{{A1}}}": per_second(0),
    f"{VLLM}_accepted_tokens_total{{{A}}}": per_second(502),
    **{
        f'{VLLM}_{kind}_tokens_per_pos_total{{{A},position="{position}"}}': per_second(rate)
        for kind, rates in (("accepted", (440, 31, 31)), ("verified", (1000, 100, 100)))
        for position, rate in enumerate(rates)
    },
    f"graph_proposer_captures_total{{{A}}}": "2x10",
    f'graph_proposer_replays_total{{{A},bucket="4"}}': per_second(10),
    f'graph_proposer_padded_rows_total{{{A},bucket="4"}}': per_second(15),
    f'graph_proposer_fallbacks_total{{{A},reason="oversize_batch"}}': per_second(2),
    f'graph_proposer_fallbacks_total{{{A},reason="prefill"}}': per_second(5),
    f'graph_proposer_fallbacks_total{{{B},reason="oversize_batch"}}': per_second(0),
    f'graph_proposer_backend{{{A},backend="eager",reason="audit"}}': "1x10",
    f'graph_proposer_backend{{{B},backend="eager",reason="not_captured"}}': "0x10",
    f'graph_proposer_backend{{{B},backend="aclgraph",reason=""}}': "1x10",
    f'graph_proposer_audits_total{{{A},result="mismatch"}}': "0x5 1x4",
    f'graph_proposer_audits_total{{{B},result="mismatch"}}': "0x10",
    f'graph_proposer_audits_total{{{B},result="passed"}}': per_second(1),
}
# The start of a query's title -> labels -> thousandths
EXPECTED = {
    "Acceptance length": {'model_name="a"': 1502},
    "Acceptance at each position": {f'model_name="a",position="{i}"': share for i, share in enumerate((440, 310, 310))},
    "Rounds a second": {'model_name="a",reason="oversize_batch"': 2000, 'model_name="b",reason="oversize_batch"': 0},
    "Spare rows": {'model_name="a",bucket="4"': 1500},
    "Alert: a hand-over": {f'{A},backend="eager",reason="audit"': 1000},
    "Alert: a graph was retired": {f'{A},result="mismatch"': 1000},
    "Alert: an engine speculates": {A1: 0},
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_query_gives_the_true_figure(tmp_path):
    block = MANUAL.read_text().split("```promql\n")[1].split("```")[0]
    cases = []
    for entry, (title, samples) in zip(block.split("\n\n"), EXPECTED.items(), strict=True):
        comment, query = entry.split("\n", 1)
        assert comment.startswith(f"# {title}")
        expected = [{"labels": f"{{{labels}}}", "value": value} for labels, value in samples.items()]
        cases.append({"expr": f"round(1000 * ({query}))", "eval_time": "10m", "exp_samples": expected})
    series = [{"series": name, "values": values} for name, values in SERIES.items()]
    file = tmp_path / "queries.yml"
    file.write_text(json.dumps({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": cases}]}))
    run = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_manual_names_the_metrics_that_exist():
    named = set(re.findall(r"graph_proposer_(\w+)", MANUAL.read_text())) - {"metrics"}  # that is the offline call
    assert named == {f"{name}_total" for name in COUNTERS} | set(GAUGES)
