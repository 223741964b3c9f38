"""`graph-proposer tune` on tiny models, and then its line in a real server under a real Prometheus."""

import json
import math
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from unittest.mock import patch

import httpx
import pytest
import yaml

from graph_proposer.engine.commands.cost import Cost
from tests.engine import models
from tests.engine.tuning import run_tune
from tests.support.blocks import random_block
from tests.support.examples import DEMO, MONITORING, users_environment
from tests.support.versions import needs_vllm

pytestmark = pytest.mark.slow

FLAGS = shlex.split("--dtype float32 --max-num-seqs 4 --kv-cache-memory-bytes 8M --block-size 16")
OPTIONS = shlex.split("-sc.speculator_options.backend replay -sc.speculator_options.audit 4")
BRIEFLY = shlex.split("--batch 2 --turns 1 --json")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a target's folder")
    records = ["Why?", "What is 2 + 2?", "How far is it?", "Go on.", "long " * 15, [{"role": "usr", "content": "Hi"}]]
    (folder / "prompts.json").write_text(json.dumps(records))
    return models.save_with_tokenizer(models.target(), folder)


def tune(target, head, *more):
    own = ["--prompts", f"{target}/prompts.json", "-k", "2", "--max-tokens", "24", "--temperature", "0"]
    return run_tune(target, head, *FLAGS, *OPTIONS, *own, "--turns", "2", "--no-rivals", *more)


@pytest.fixture(scope="module")
def tuned(target, folders):
    """Its output where a round costs little at batch 1 and much at 4, and the steps that each timing really took."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from graph_proposer.engine.commands.tune_engine import TIMED, TuneEngine

    steps, timed, time_round, sample = [], {}, TuneEngine.time_round, GPUModelRunner.sample_tokens

    def watched_step(runner, *arguments):
        counts, batch = runner.speculator.proposer.counts, runner.execute_model_state.input_batch
        before = counts.of("replays").total() + counts.of("fallbacks").total()
        result = sample(runner, *arguments)
        drafted = counts.of("replays").total() + counts.of("fallbacks").total() > before
        steps.append((batch.num_reqs, batch.num_tokens_after_padding, drafted))
        return result

    def with_set_costs(engine, k):
        cost = time_round(engine, k)
        size = steps[-1][0]
        timed.setdefault((size, k), set()).update(steps[-TIMED:])
        assert cost.target_ms > 0 and (cost.draft_ms > 0) == (k is not None)
        return Cost(1e3 + 1e3 * (size - 1) * (k or 0), 0 if k is None else 50)

    with (
        patch.object(GPUModelRunner, "sample_tokens", watched_step),
        patch.object(TuneEngine, "time_round", with_set_costs),
    ):
        return tune(target, folders["all"], "--chart", f"{target}/chart.svg"), timed


def test_each_timing_is_of_the_steps_that_it_names(tuned):
    modes = [(size, k) for size in (1, 4) for k in (None, 0, 1, 2)]
    assert tuned[1] == {(size, k): {(size, size * (1 + (k or 0)), k is not None)} for size, k in modes}


def test_what_it_says(tuned, target):
    output = " ".join(tuned[0].split())
    assert "drafted by replay" in output and re.search(r"in \d+ rounds: 100%, 100%", output)
    assert re.search(r"Left out 2 of the records. At record 6 .* no message .* At record 5 .* has more than", output)
    assert "no chat template" in output
    assert "It does not pay in batches of 4," in output
    with open(f"{target}/chart.svg") as chart:
        assert "no speculation" in chart.read()


def test_a_useless_head_does_not_pay(target, folders):
    report = json.loads(tune(target, folders["none"], "-sc.speculator_options.lookup", "false", *BRIEFLY))
    assert (report["pays"], report["speculative_config"]) == (False, None) and report["acceptance"][0] < 0.05
    assert "does not pay" in report["verdict"] and "Likely causes" in report["verdict"]


@pytest.mark.soak
def test_stocks_drafts_on_two_ranks(target, folders):
    report = json.loads(tune(target, folders["all"], "-tp", "2", "--enable-lora", *BRIEFLY))
    assert report["setup"]["drafter"] == "stock (LoRA)" and report["acceptance"][0] == 1
    assert all(row["draft_ms"] > 0 for row in report["batches"][0]["by_k"])


def test_a_batch_that_the_cache_cannot_hold(target, folders):
    report = json.loads(tune(target, folders["all"], "--num-gpu-blocks-override", "8", "--turns", "1", "--json"))
    assert [batch["size"] for batch in report["batches"]] == [1] and "cannot hold 4" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--batch", "5"], "--batch has 5, and --max-num-seqs is 4"),
        (["--method", "graph_eagle"], 'Set "method" to "graph_eagle3"'),
        (["-sc.speculator_options.history", "all"], "history must be 'scoped' or 'shared'"),
        (["--max-model-len", "30"], "takes none of the prompts"),
    ],
)
def test_what_it_refuses_before_the_engine_starts(target, folders, capfd, more, words):
    with pytest.raises(SystemExit, match="1"):
        tune(target, folders["all"], *more)
    message = capfd.readouterr().err
    assert words in message and "Starting" not in message


@pytest.mark.parametrize(
    "setting", ["prefill_context_kv_only", pytest.param("prefill_skip_draft_verification", marks=needs_vllm("0.36"))]
)
def test_a_prefill_instance_has_no_drafts_to_measure(target, tmp_path, capfd, setting):
    producer = json.dumps({"kv_connector": "ExampleConnector", "kv_role": "kv_producer"})
    flags = f"-sc.{setting}", "true", "--kv-transfer-config", producer
    with pytest.raises(SystemExit, match="1"):
        tune(target, models.save(random_block("dflash"), tmp_path), *flags)
    assert f'"{setting}" makes no drafts' in capfd.readouterr().err.splitlines()[-1]


@contextmanager
def prometheus(server, folder):
    """With the example's own configuration, but for the port and the intervals."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(config["global"], "200ms")
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{server.base_url.port}"]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client:
                yield lambda route, **params: client.get(route, params=params).raise_for_status().json()["data"]
        finally:
            process.terminate()


def documented_queries():
    """An alert gives nothing while all is well, so its last condition is turned round."""
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for query in (target["expr"] for target in panel["targets"]):
            yield query.replace("$__rate_interval", "1m").replace("$model", ".*").replace("$instance", ".*")
    for page in (MONITORING.parents[1] / "docs").glob("*.md"):
        for block in re.findall(r"```promql\n(.*?)```", page.read_text(), re.S):
            for query in block.strip().split("\n\n"):
                turned = query.removesuffix(" > 0").replace(" unless ", " and ").replace('reason!=""', 'reason=""')
                yield turned if "# Alert" in query else query


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_its_line_starts_a_server_that_answers_every_query(tuned, target, tmp_path):
    line = tuned[0].splitlines()[-1]
    assert json.loads(shlex.split(line)[1])["num_speculative_tokens_per_batch_size"] == [[1, 1, 2], [2, 4, 0]]
    flags = shlex.join([target, *FLAGS, "--host", "127.0.0.1", "--per-request-spec-decode-metrics", "summary"])
    command = ["bash", "-c", f'exec vllm serve {flags} {line} "$@"', "bash"]
    with DEMO["serving"](command, env=users_environment()) as server, prometheus(server, tmp_path) as ask:

        def values(query):
            with suppress(httpx.HTTPError):  # until it has started
                return [float(series["value"][1]) for series in ask("query", query=query)["result"]]
            return []

        def wait_for(query):
            deadline = time.monotonic() + 60
            while not values(query):
                assert time.monotonic() < deadline, query
                time.sleep(0.1)

        wait_for("up == 1")
        request = {"prompt": "Why?", "temperature": 0, "max_tokens": 24}
        reply = server.post("/v1/completions", json=request, timeout=60).raise_for_status().json()
        assert reply["metrics"]["speculative_decoding"]["mean_acceptance_length"] > 2.5
        wait_for("vllm:request_time_per_output_token_seconds_count > 0")

        queries = list(documented_queries())
        assert len(queries) >= 18
        assert [query for query in queries if not any(map(math.isfinite, values(query)))] == []
        ((labels, _),) = (series.values() for series in ask("query", query="graph_proposer_info")["result"])
        assert (labels["method"], labels["k"]) == ("graph_eagle3", "2")
        assert json.loads(labels["options"]) == {"backend": "replay", "audit": 4}
        (group,) = ask("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        assert {rule["state"] for rule in group["rules"] if rule["type"] == "alerting"} == {"inactive"}
        for name in set(re.findall(r"(?:vllm:|graph_proposer_)\w+", " ".join(r["query"] for r in group["rules"]))):
            assert values(name), name
