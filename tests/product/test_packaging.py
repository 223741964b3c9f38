"""Installed from a wheel or from git, and served outside the checkout."""

import json
import os
import runpy
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.engine import models
from tests.support.examples import EXAMPLE
from tests.support.heads import random_head

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def output_of(*command, cwd):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


def wheel(folder):
    """By way of the source archive, so that a file missing from either shows."""
    output_of(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(("source", "workers"), [(wheel, "spawn"), (git, "fork")])
def test_an_installed_copy_serves(source, workers, tmp_path):
    # A new environment that sees this one's packages, but not its editable link to the checkout.
    venv.create(tmp_path / "env")
    python, (packages,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    (packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
    install = python, "-m", "pip", "install", "--no-index", "--no-build-isolation"
    output_of(*install, "--ignore-installed", "--no-deps", source(tmp_path), cwd=tmp_path)
    assert output_of(
        python, "-c", "from graph_proposer import capture; print(capture.__file__)", cwd=tmp_path
    ).startswith(str(packages))
    assert not (packages / "capture").exists()
    (metadata,) = packages.glob("graph_proposer-*/METADATA")
    needs = {line.split(": ")[1] for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist")}
    vllm_needs_too = {
        "huggingface_hub",
        "numpy",
        "packaging",
        "pydantic",
        "safetensors",
        "tokenizers",
        "torch",
        "tqdm",
        "transformers",
    }
    assert {need for need in needs if "extra" not in need} == vllm_needs_too

    head, target = models.save(random_head(), tmp_path / "head"), models.save(models.target(), tmp_path / "target")
    speculative = {"method": "graph_eagle3", "model": head, "num_speculative_tokens": 1}
    command = [
        *(python, "-m", "vllm.entrypoints.cli.main", "serve", target, "--host", "127.0.0.1", "--skip-tokenizer-init"),
        *("--dtype", "float32", "--max-num-seqs", "1", "--speculative-config", json.dumps(speculative)),
    ]
    environment = os.environ | {"GRAPH_PROPOSER_HOST": "1", "VLLM_WORKER_MULTIPROC_METHOD": workers}
    environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
    demo = runpy.run_path(EXAMPLE / "demo.py")
    with demo["serving"](command, cwd=tmp_path, env=environment) as client:
        first = {"prompt": [4], "max_tokens": 16, "ignore_eos": True}  # it runs past the first live checks
        client.post("/v1/completions", json=first, timeout=120).raise_for_status()
        replays = demo["read_metrics"](client)["graph_proposer_replays_total"]["1"]
        request = {"prompt": [1, 2, 3], "max_tokens": 6, "temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
        assert client.post("/v1/completions", json=request, timeout=120).json()["usage"]["completion_tokens"] == 6
        metrics = demo["read_metrics"](client)
    assert metrics["graph_proposer_replays_total"]["1"] >= replays + 2
    assert metrics["graph_proposer_fallbacks_total"]["prefill"] == 1
