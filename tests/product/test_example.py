"""The example head and its scripts, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
import torch

from graph_proposer.host import activate
from tests.support.examples import DEMO, EXAMPLE, users_environment

PROMPTS = (EXAMPLE / "unseen_prompts.txt").read_text().splitlines()


def run(script, *arguments):
    command = [sys.executable, EXAMPLE / script, *arguments]
    return subprocess.run(command, env=users_environment(), stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def server():
    with DEMO["serving"]([EXAMPLE / "serve.sh"], env=users_environment()) as client:
        yield client


def test_the_head_is_small():
    assert 1e6 < (EXAMPLE / "model.safetensors").stat().st_size <= 25e6


def test_no_training_prompt_is_among_the_unseen(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE / "training")
    import prompts

    templates = [template for _, kind in prompts.TEMPLATES for template in prompts.choices(kind)]
    patterns = [re.sub(r"\\\{\w+\\\}", ".+", re.escape(template)) for template in templates]
    assert len(PROMPTS) == 24 and any(re.search(pattern, "What is 2 + 2?") for pattern in patterns)
    assert not [prompt for prompt in PROMPTS for pattern in patterns if re.fullmatch(f"(.*[,.:!] )?{pattern}", prompt)]


@pytest.mark.slow
def test_the_demo(server, monkeypatch, capsys):
    def serving(command):
        assert command == [EXAMPLE / "serve.sh"]
        return nullcontext(server)

    monkeypatch.setitem(DEMO["main"].__globals__, "serving", serving)
    DEMO["chat"](server, "Name five colours.")  # stock drafts a server's first prompt, to check our round
    DEMO["main"]()
    output = capsys.readouterr().out
    assert "Paris" in output
    assert re.search(r"Acceptance per position: [1-9]\d%, \d+%, \d+%", output)
    assert "Backend: inductor\nSelf-check: passed\n" in output
    assert re.search(r"Replays by bucket: 1: \d+, 4: \d+", output)
    assert re.search(r"Fallbacks by reason: .*prefill: \d+", output) and "no_graphs" not in output


def scores(capfd, *arguments):
    """By kind of traffic: ours over the best of stock, without adaptive verification and with it."""
    DEMO["score"](*arguments)
    output, errors = capfd.readouterr()
    assert errors == ""
    rows = re.findall(r"^(\w+) .* ([\d.]+)x +([\d.]+)x$", output, re.M)
    return {kind: (float(fixed), float(adaptive)) for kind, fixed, adaptive in rows}


@pytest.mark.slow
def test_the_demos_score_on_a_prompt_of_each_kind(capfd):
    found = scores(capfd, "--count", "3", "--max-tokens", "16", "--rivals", '{"eagle3": [2]}')
    assert list(found) == ["chat", "edits", "templated", "mix"] and min(found["edits"]) > 1


@pytest.mark.slow
@pytest.mark.soak
def test_the_demo_ends_ahead_of_stock_on_the_mix(capfd):
    assert min(scores(capfd)["mix"]) > 1


def test_a_score_that_fails_shows_its_log(capfd):
    with pytest.raises(subprocess.CalledProcessError):
        DEMO["score"]("--count", "often")
    assert "invalid int value: 'often'" in capfd.readouterr().err


def test_a_server_that_fails_shows_its_log(capfd):
    failing = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(RuntimeError, match="did not start"), DEMO["serving"](failing):
        pass
    assert "no such model" in capfd.readouterr().err


def acceptance_length(*arguments):
    output = run("acceptance.py", *arguments)  # among vLLM's log lines
    return json.loads(re.search(r'{"acceptance_length".*}', output)[0])["acceptance_length"]


def served_acceptance_length(server, prompts):
    def totals():
        metrics = DEMO["read_metrics"](server)
        names = "vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens", "graph_proposer_replays"
        return [sum(metrics[f"{name}_total"].values()) for name in names]

    before = totals()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: DEMO["chat"](server, prompt), prompts))
    rounds, accepted, replays = (after - start for after, start in zip(totals(), before, strict=True))
    metrics = DEMO["read_metrics"](server)
    assert metrics["graph_proposer_backend"]["inductor"] == 1 and replays >= rounds / 4
    return 1 + accepted / rounds


@pytest.mark.slow
def test_acceptance_on_unseen_prompts_in_the_compiled_graph(server):
    assert served_acceptance_length(server, PROMPTS[::3]) >= 1.6


@pytest.mark.slow
@pytest.mark.soak
def test_the_compiled_graph_is_accepted_as_often_as_stock(server):
    ours = served_acceptance_length(server, PROMPTS)
    stock = acceptance_length("--max-tokens", "48", "--method", "eagle3")
    assert ours >= 1.6 and ours == pytest.approx(stock, rel=0.01)


@pytest.mark.slow
def test_the_server_listens_on_loopback_alone(server):
    sockets = [each for process in psutil.Process().children(recursive=True) for each in process.net_connections()]
    addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(addresses) > 1 and set(addresses) == {"127.0.0.1"}  # the API's, and gloo's


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("127.0.0.1", "lo")),
        ({"VLLM_HOST_IP": ""}, ("127.0.0.1", "lo")),
        ({"VLLM_HOST_IP": "::1"}, ("::1", "lo")),
        ({"VLLM_HOST_IP": "192.0.2.1"}, ("192.0.2.1", None)),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, ("127.0.0.1", "eth0")),
        ({"GRAPH_PROPOSER_HOST": "0"}, (None, None)),
    ],
)
def test_the_host_platform_keeps_to_loopback_unless_told_otherwise(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", {"GRAPH_PROPOSER_HOST": "1"} | given)
    for name in ("empty_cache", "empty_host_cache"):  # so that they are put back
        monkeypatch.setattr(torch.accelerator, name, None)
    activate()
    assert (os.environ.get("VLLM_HOST_IP"), os.environ.get("GLOO_SOCKET_IFNAME")) == expected


EAGER = "--options", '{"backend": "eager", "strict": true}'  # spares a compile; parity holds the graphs to it


@pytest.mark.slow
@pytest.mark.soak
def test_a_real_draft_model_is_accepted():
    """The README's two public models. With `strict`, the engine stops if our round differs from stock's."""
    assert acceptance_length("--max-tokens", "16", "--every", "12", "--method", "graph_draft_model", *EAGER) >= 2


@pytest.mark.slow
@pytest.mark.soak
def test_a_real_draft_model_is_accepted_as_often_as_under_stock():
    few = "--max-tokens", "24", "--every", "6"
    ours = acceptance_length(*few, "--method", "graph_draft_model", *EAGER)
    assert ours >= 2 and ours == pytest.approx(acceptance_length(*few, "--method", "draft_model"), rel=0.01)
