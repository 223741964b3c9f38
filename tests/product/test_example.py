"""The example head and its scripts, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m-eagle3"


def run(script, *arguments):
    # Without what the engine tests export, and with vllm on the path as in an activated environment.
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    command = [sys.executable, EXAMPLE / script, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_head_is_small():
    assert 1e6 < (EXAMPLE / "model.safetensors").stat().st_size <= 25e6


def test_no_training_prompt_is_among_the_unseen(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE / "training")
    import prompts

    templates = [template for _, kind in prompts.TEMPLATES for template in prompts.choices(kind)]
    patterns = [re.sub(r"\\\{\w+\\\}", ".+", re.escape(template)) for template in templates]
    unseen = (EXAMPLE / "unseen_prompts.txt").read_text().splitlines()
    assert len(unseen) == 24 and any(re.search(pattern, "What is 2 + 2?") for pattern in patterns)
    assert not [prompt for prompt in unseen for pattern in patterns if re.fullmatch(f"(.*[,.:!] )?{pattern}", prompt)]


@pytest.mark.slow
def test_the_demo():
    output = run("demo.py")
    assert "Paris" in output
    assert re.search(r"Acceptance per position: [1-9]\d%, \d+%, \d+%", output)
    assert "Backend: inductor\nSelf-check: passed\n" in output
    assert re.search(r"Replays by bucket: 1: \d+, 4: \d+", output)
    assert re.search(r"Fallbacks by reason: .*prefill: \d+", output) and "no_graphs" not in output


def acceptance_length(*arguments):
    output = run("acceptance.py", *arguments)  # among vLLM's log lines
    return json.loads(re.search(r'{"acceptance_length".*}', output)[0])["acceptance_length"]


EAGER = "--options", '{"backend": "eager", "strict": true}'  # spares a compile; parity holds the graphs to it


@pytest.mark.slow
def test_acceptance_on_unseen_prompts():
    ours, stock = (acceptance_length("--max-tokens", "48", *method) for method in (EAGER, ("--method", "eagle3")))
    assert ours >= 1.6 and ours == pytest.approx(stock, rel=0.01)


@pytest.mark.slow
def test_a_real_draft_model_is_accepted_as_often_as_under_stock():
    few = "--max-tokens", "24", "--every", "6"
    ours = acceptance_length(*few, "--method", "graph_draft_model", *EAGER)
    assert ours >= 2 and ours == pytest.approx(acceptance_length(*few, "--method", "draft_model"), rel=0.01)
