"""`vllm serve` on the CPU backend, with its own processes, its warm-up, two threads and the default buckets."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine import models
from tests.engine.harness import MAX_MODEL_LEN, K
from tests.engine.heads import HEADS
from tests.engine.live import text
from tests.support.examples import DEMO, users_environment


@pytest.mark.soak
def test_a_server_compiles_one_graph_at_start_up_and_drafts_every_batch_in_it(tmp_path):
    target = models.save_with_tokenizer(models.target(), tmp_path / "target")
    head = models.save(HEADS["all"], tmp_path / "head")
    speculative = {"method": "graph_eagle3", "model": head, "num_speculative_tokens": K}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", target, "--host", "127.0.0.1"]
    command += ["--dtype", "float32", "--max-model-len", str(MAX_MODEL_LEN), "--max-num-seqs", "16"]
    command += ["--kv-cache-memory-bytes", str(1 << 26), "--compilation-config", '{"mode": 0}']
    command += ["--speculative-config", json.dumps(speculative)]
    environment = users_environment() | {"GRAPH_PROPOSER_CACHE_DIR": str(tmp_path / "cache"), "OMP_NUM_THREADS": "2"}

    with DEMO["serving"](command, env=environment) as client, ThreadPoolExecutor(5) as pool:

        def complete(seed):
            request = {"prompt": text(9, seed), "temperature": 0, "max_tokens": 80, "ignore_eos": True}
            client.post("/v1/completions", json=request, timeout=60).raise_for_status()

        assert len(list(tmp_path.glob("cache/*/graph.so"))) == 1
        list(pool.map(complete, range(10)))
        metrics = DEMO["read_metrics"](client)

    assert metrics["graph_proposer_backend"]["inductor"] == metrics["graph_proposer_self_check"]["passed"] == 1
    assert sum(metrics["graph_proposer_graphs"].values()) > 2
    assert sum(metrics["graph_proposer_replays_total"].values()) > 20
    assert not any(metrics["graph_proposer_padded_rows_total"].values())
    drafted, accepted = (metrics[f"vllm:spec_decode_num_{name}_tokens_total"][""] for name in ("draft", "accepted"))
    assert accepted > 0.9 * drafted
