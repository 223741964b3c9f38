"""The route from a worker to /metrics, with real processes and no model."""

import multiprocessing
import os
import shutil
import signal
import tempfile
from functools import partial
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from graph_proposer.engine.metrics import create_counts, publish_metrics
from graph_proposer.reasons import Fallback
from graph_proposer.serving.report import metrics
from tests.support.full_disk import full_disk


def worker(model_name, engine=0, rank=0):
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(target_model_config=SimpleNamespace(served_model_name=model_name)),
        parallel_config=SimpleNamespace(data_parallel_index=engine),
    )
    return create_counts(config, rank)


def scrape(model_name, text=None):
    """(metric, engine, other label values) -> value, through the text that Prometheus gets."""
    found = {}
    for family in text_string_to_metric_families(text or generate_latest(REGISTRY).decode()):
        for name, labels, value, *_ in family.samples:
            if name.startswith("graph_proposer_") and labels.pop("model_name", None) == model_name:
                key = name.removeprefix("graph_proposer_"), labels.pop("engine"), *labels.values()
                found[key] = value
    return found


@pytest.fixture
def name(request):
    publish_metrics()
    return request.node.name


def test_every_series_starts_at_zero(name):
    worker(name).serving_with([1, 8])
    assert scrape(name) == {
        **{(counter, "0", bucket): 0 for counter in ("replays_total", "padded_rows_total") for bucket in ("1", "8")},
        **{("fallbacks_total", "0", reason.label): 0 for reason in Fallback},
        **{("audits_total", "0", result): 0 for result in ("passed", "mismatch", "skipped")},
        **{("stock_rounds_total", "0", mode): 0 for mode in ("full", "piecewise", "eager")},
        **{(f"control_{name}_total", "0", arm): 0 for name in ("rows", "accepted") for arm in ("graph", "control")},
        ("captures_total", "0"): 0,
        ("lookup_rows_total", "0"): 0,
        ("graphs", "0", "1"): 1,
        ("graphs", "0", "8"): 1,
    }


@pytest.mark.parametrize("model", ['a "b",engine="7"} 1\n\\n # é模型', "long" * 5000], ids=["marks", "long"])
def test_engines_count_apart_under_the_models_own_name(name, model):
    first, second, other_rank = worker(model), worker(model, engine=1), worker(model, rank=1)
    for counts in (first, second, second, other_rank):
        counts.replay(4)
    second.serving_with([4])  # as after a new capture
    found = scrape(model)
    assert (found["replays_total", "0", "4"], found["replays_total", "1", "4"]) == (1, 2)


@pytest.mark.parametrize("address", ["", "{other} host:1:2"], ids=["none", "another file"])
def test_an_engine_that_cannot_be_counted_says_so(name, address, tmp_path, monkeypatch, log):
    (other := tmp_path / "other").write_text("kept")
    monkeypatch.setenv("GRAPH_PROPOSER_METRICS_FILE", address.format(other=other))
    monkeypatch.setattr("vllm.envs.VLLM_LOG_STATS_INTERVAL", 0)
    log.set_level("INFO", "vllm.graph_proposer")
    counts = worker(name, engine=3)
    counts.replay(2)
    counts.log_if_due()
    assert "metrics leave out engine 3" in log.text and "replays by bucket {2: 1}" in log.text
    assert not scrape(name) and other.read_text() == "kept"


def test_so_does_one_on_a_headless_node(name, monkeypatch, log):
    from vllm.entrypoints.cli.serve import run_headless

    def build_config(*args, **kwargs):
        publish_metrics()
        raise InterruptedError

    engine_args = SimpleNamespace(create_engine_config=build_config)
    monkeypatch.setattr("vllm.AsyncEngineArgs.from_cli_args", lambda args: engine_args)
    with pytest.raises(InterruptedError):
        run_headless(SimpleNamespace(api_server_count=0, reasoning_parser_plugin=None))
    worker(name, engine=2)
    assert "metrics leave out engine 2" in log.text


def test_a_file_that_cannot_grow_loses_only_the_new_series(name, log):
    counts = worker(name)
    size = os.stat(os.environ["GRAPH_PROPOSER_METRICS_FILE"].split()[0]).st_size
    with full_disk(max_file_bytes=size + 20):
        counts.replay(1)
    counts.replay(2)
    counts.capture()
    found = scrape(name)
    assert found["replays_total", "0", "2"] == found["captures_total", "0"] == 1
    assert ("replays_total", "0", "1") not in found and "cannot add metrics" in log.text


def exit_code_of(job):
    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("several", [False, True], ids=["one API server", "several"])
def test_counts_outlive_a_cleaning_and_a_kill_leaves_nothing(name, several, tmp_path):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm.entrypoints.serve.instrumentator.metrics import attach_router

    (folder := tmp_path / "temporary").mkdir()
    collect = MultiProcessCollector.collect

    def publish_as_a_new_process():
        for collector in list(REGISTRY._collector_to_names):
            REGISTRY.unregister(collector)
        metrics._serve_file.cache_clear()
        MultiProcessCollector.collect = collect
        publish_metrics()

    def clean():
        shutil.rmtree(folder)
        folder.mkdir()

    def api_server(expected):
        if several:  # vLLM spawns these, so they start with the environment alone
            publish_as_a_new_process()
        attach_router(app := FastAPI())
        text = TestClient(app).get("/metrics").raise_for_status().text
        assert scrape(name, text)["replays_total", "0", "1"] == expected

    def front_end():
        tempfile.tempdir = str(folder)
        del os.environ["GRAPH_PROPOSER_METRICS_FILE"]
        if several:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
        publish_as_a_new_process()
        assert os.stat(os.environ["GRAPH_PROPOSER_METRICS_FILE"].split()[0]).st_mode & 0o077 == 0
        assert not list(folder.iterdir())
        for expected in (1, 2):
            clean()
            assert exit_code_of(lambda: worker(name).replay(1)) == 0
            clean()
            assert exit_code_of(partial(api_server, expected)) == 0
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_code_of(front_end) == -signal.SIGKILL
    assert not list(folder.iterdir())
