"""What an offline `LLM` shows of its drafting: counters, gauges, the periodic log and profiler ranges."""

import re
from collections import Counter
from importlib.metadata import version

import pytest
import torch
from prometheus_client import REGISTRY

from graph_proposer.engine import metrics
from tests.engine import models
from tests.engine.harness import run_engine, run_workload, workload
from tests.engine.live import greedy, live, metric, text
from tests.support.heads import random_head

pytestmark = pytest.mark.slow


class TestServing:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(folders):
        with live(folders["target"], folders["some"]) as server:
            yield server

    def test_the_counters_add_up_to_the_steps_that_ran(self, server):
        names = "replays_total", "padded_rows_total", "fallbacks_total", "captures_total", "audits_total"
        before = [metric(name) for name in names]
        steps = run_workload(server.llm, [*workload(), [(text(5), 12)]]).report["steps"]
        replays, padded, fallbacks, captures, audits = (metric(n) - old for n, old in zip(names, before, strict=True))
        sizes = [step["num_reqs"] for step in steps if step["replays"]]
        assert replays == Counter(("1",) if size == 1 else ("4",) for size in sizes) and len(replays) == 2
        assert padded == {("4",): sum(4 - size for size in sizes if size > 1)}
        assert fallbacks.total() == sum(not step["steady"] or step["num_reqs"] > 4 for step in steps)
        assert {"prefill", "chunked_prefill", "mixed_batch", "oversize_batch"} <= {reason for (reason,) in fallbacks}
        assert not captures and not audits

    def test_an_llm_gives_its_own_counts(self, server):
        config = server.llm.llm_engine.vllm_config
        (before,) = server.llm.collective_rpc("graph_proposer_metrics")
        everyones = metric("replays_total")
        metrics.create_counts(config, rank=0).replay(1)  # as another engine of the same model does
        server.generate([(text(5), greedy(12))])
        (after,) = server.llm.collective_rpc("graph_proposer_metrics")
        own = after["graph_proposer_replays_total"]["1"] - before["graph_proposer_replays_total"]["1"]
        assert own > 0 and metric("replays_total") - everyones == {("1",): own + 1}
        assert after["graph_proposer_backend"]["replay"] == 1

    def test_the_labels_are_those_of_vllms_own_series(self, server):
        from vllm.v1.metrics.loggers import PrometheusStatLogger

        PrometheusStatLogger(server.llm.llm_engine.vllm_config)
        (family,) = (family for family in REGISTRY.collect() if family.name == "vllm:spec_decode_num_drafts")
        labels = family.samples[0].labels
        assert set(labels) == {"model_name", "engine"}
        assert REGISTRY.get_sample_value("graph_proposer_graphs", labels | {"bucket": "4"}) >= 1

    def test_a_speculator_that_is_built_and_never_loaded_adds_nothing(self, server):
        """vllm-ascend builds one, and then replaces it by another."""
        speculator, before = server.speculator, metric("info")
        requests = server.llm.collective_rpc(lambda worker: worker.model_runner.req_states)[0]
        type(speculator)(speculator.vllm_config, speculator.device, requests)
        assert metric("info") == before
        assert before["3", "graph_eagle3", '{"backend":"replay"}', version("graph-proposer")] >= 1

    def test_the_periodic_log_tells_each_round_once(self, server, log, monkeypatch):
        counts = server.speculator.proposer.counts
        monkeypatch.setattr(metrics.envs, "VLLM_LOG_STATS_INTERVAL", 0)
        counts.log_if_due()
        log.clear()
        before = metric("replays_total")
        server.generate([(text(5), greedy(12))])
        counts.log_if_due()
        logged = re.findall(r"graph-proposer on replay: replays by bucket {1: (\d+)}, 0 padded rows", log.text)
        assert {("1",): sum(map(int, logged))} == metric("replays_total") - before
        assert log.text.count("fallbacks {'prefill': 1}") == 1 and "{}, 0 padded rows, fallbacks {}" not in log.text

        monkeypatch.setattr(metrics.envs, "VLLM_LOG_STATS_INTERVAL", float("inf"))
        log.clear()
        server.generate([(text(5), greedy(12))])
        assert not log.text

    def test_a_profile_has_a_range_for_each_part(self, server):
        before = metric("replays_total")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            server.generate([(text(3, seed), greedy(6 if seed else 10)) for seed in range(5)])
        ranges = Counter(event.name() for event in profile.profiler.kineto_results.events())
        assert all(ranges[f"graph_proposer: {part}"] for part in ("ingest", "fill", "eager", "write"))
        assert ranges["graph_proposer: replay"] == (metric("replays_total") - before).total() > 0


def test_graphs_that_vllm_never_asks_for(folders, monkeypatch):
    monkeypatch.setattr("graph_proposer.engine.speculator.GraphSpeculator.capture", lambda self: None)
    before = [metric(name) for name in ("backend", "self_check", "graphs")]
    with live(folders["target"], folders["some"]) as server:
        assert server.state() == ("eager", "not_captured", "passed", [])
    assert not any(metric(name) - old for name, old in zip(("backend", "self_check", "graphs"), before, strict=True))


def test_a_hand_over_in_the_worker(folders, tmp_path):
    head = models.save(random_head(sliding_window=4, layer_types=["sliding_attention"]), tmp_path)
    with live(folders["target"], head) as server:
        assert server.state() == ("stock", "a sliding window below 2k + 2", "not_run", [])
    with pytest.raises(ValueError, match=r"does not serve a sliding window below 2k \+ 2, and .*strict is set"):
        run_engine(folders["target"], head, options={"strict": True})
