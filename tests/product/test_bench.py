"""The benchmark runs and reports. No test asserts a time."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from graph_proposer.cli import main
from graph_proposer.cli.bench.random_models import save_models
from graph_proposer.cli.bench.report import Case, Report
from graph_proposer.cli.bench.shapes import SHAPES
from graph_proposer.cli.bench.timing import Stopwatch, Timing
from graph_proposer.families import METHODS
from graph_proposer.host import clock

TINY = ["bench", "--shape", "tiny", "--backend", "replay", "--rounds", "2", "--batch", "1", "3", "--context", "20"]


def bench(folder, *arguments, prelude="pass"):
    script = f"import sys; {prelude}; from graph_proposer.cli import main; main()"
    command = [sys.executable, "-c", script, *TINY, "--json", folder / "report.json", *arguments]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "Traceback" not in run.stdout + run.stderr, run.stdout + run.stderr
    return run.stdout, json.loads((folder / "report.json").read_text())


def test_with_only_torch_it_compares_backends(tmp_path):
    table, report = bench(tmp_path, "--lookup", "--chart", tmp_path / "chart.svg", prelude="sys.modules['vllm'] = None")
    assert [list(case["contenders"]) for case in report["cases"]] == [["eager", "replay", "lookup alone"]] * 2
    assert "batch 3, context 20" in table and "dispatcher" in table and "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
def test_in_the_engine_it_compares_with_stock(tmp_path):
    (tmp_path / "ids.txt").write_text("0\n2\n4\n")
    _, report = bench(tmp_path, "--prefill", "50", "--shortlist", tmp_path / "ids.txt", "--update")
    assert list(report["cases"].pop()["contenders"]) == ["load_weights", "our refresh"]
    assert [case["name"] for case in report["cases"]] == ["batch 1, context 20", "batch 3, context 20", "prefill of 50"]
    contenders = ["stock eagle3", "graph_eagle3", "with the shortlist"]
    assert all(list(case["contenders"]) == contenders for case in report["cases"])


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_a_random_pair_that_fits(check, tmp_path, method):
    report = check(*save_models(SHAPES["tiny"]._replace(method=method), torch.bfloat16, 64, tmp_path))
    assert report["family"] == method and report["ok"], report["problems"]


@pytest.mark.soak
@pytest.mark.parametrize("method", METHODS)
def test_in_the_engine_it_times_every_method(tmp_path, method):
    _, report = bench(tmp_path, "--method", method)
    assert [list(case["contenders"]) for case in report["cases"]] == [[f"stock {method}", f"graph_{method}"]] * 2


class Reads(TorchDispatchMode):
    """A clock that runs only as operators read their largest input: ours at 4 GB/s, and torch's at 1 GB/s."""

    seconds = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            size = max((each.nbytes for each in args if isinstance(each, torch.Tensor)), default=0)
            self.seconds += size / (4e9 if func.namespace == "graph_proposer" else 1e9)
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "bytes_a_millisecond"), [("inductor", 4e6), ("replay", 1e6)])
def test_the_cpu_kernels_take_part_in_measuring_the_bandwidth(monkeypatch, backend, bytes_a_millisecond):
    stopwatch = Stopwatch(torch.device("cpu"), backend, rounds=2)
    with Reads() as reads:
        monkeypatch.setattr(clock, "now", lambda: reads.seconds)
        timings, bandwidth = stopwatch.take_turns({"nothing": list})
    assert timings == {"nothing": (0, 0, 0)}, "a probe counted in a contender's time"
    assert bandwidth == pytest.approx(bytes_a_millisecond)


def test_the_clock_stands_still_while_a_kernel_is_emulated(monkeypatch):
    time = SimpleNamespace(seconds=0, perf_counter=lambda: time.seconds)
    monkeypatch.setattr(clock, "time", time)
    monkeypatch.setattr(clock, "_emulated_seconds", 0)
    with clock.emulating():
        time.seconds += 5
    time.seconds += 1
    assert clock.now() == 1


def test_the_report_does_its_sums_and_keeps_names_as_text(tmp_path):
    case = Case("batch 1", {"stock": Timing.of([0.010, 0.012, 0.020]), "ours": Timing.of([0.003])}, floor_ms=2)
    report = Report({"head": r"my $\head_{$", "dtype": "float32", "k": 3, "device": "CPU"}, cases=[case])
    assert report.table().splitlines()[-1].split()[2:] == ["ours", "3.00", "3.00-3.00", "4.00x", "2.00", "1.50"]
    report.draw(tmp_path / "chart.svg")
    assert r"my $\head_{$" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "0"], "not a positive whole number"),
        (["--head", "h"], "go together"),
        (["--bare", "--method", "mtp"], "The method mtp needs vLLM"),
        (["--update", "--bare"], "needs vLLM and a --shape"),
        (["--max-model-len", "100"], "must be at least 216"),
        (["--chart", "chart.txt"], "ends in .svg or .png"),
        (["--json", "absent/report.json"], "a folder that exists"),
        (["--bare", "--backend", "acl"], "no backend 'acl'"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
