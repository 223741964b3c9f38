"""`make soak`: mixed traffic against a real `vllm serve` on loopback, with the audit on and a cache that preempts."""

import json
import os
import random
import re
import runpy
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from tests.engine import models

DEMO = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "smollm2-135m-eagle3" / "demo.py"))
PASSES, REQUESTS = 4, {1: 6, 2: 8, 4: 16, 8: 24, 16: 32, 32: 64}  # of each pass, by concurrency
KINDS = {"greedy": 8, "shared prefix": 4, "disconnect": 3, "to the limit": 2, "sampled": 1, "grammar": 1, "logprobs": 1}
MAX_MODEL_LEN, PATTERN = 256, "([a-f]{3}[0-9]){3}"
MAX_GROWTH_MIB = 16  # after the first pass, which brings every buffer to its size
TIMEOUT_SECONDS = 300  # of a request
ENVIRONMENT = {
    "GRAPH_PROPOSER_HOST": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "60",  # longer than the client's, so no request meets a closing connection
}  # fmt: skip


def command(folder):
    longest = {"max_position_embeddings": MAX_MODEL_LEN}
    target, head = (each._replace(config=each.config | longest) for each in (models.target(), models.partial_head()))
    speculative = {
        "method": "graph_eagle3",
        "model": models.save(head, folder / "head"),
        "num_speculative_tokens": 3,
        "speculator_options": {"buckets": [1, 8, 24], "audit": 4, "strict": True},
    }
    return [
        *("vllm", "serve", models.save_with_tokenizer(target, folder / "target"), "--host", "127.0.0.1"),
        *("--dtype", "float32", "--max-num-seqs", "32", "--max-num-batched-tokens", "256", "--block-size", "16"),
        *("--num-gpu-blocks-override", "112", "--speculative-config", json.dumps(speculative)),
    ]


def draw(rng):
    def text(length):
        return rng.choices(range(1, 128), k=length)  # ASCII: a broken character would spill into the answer's text

    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    body = {"prompt": text(rng.randint(1, 40)), "max_tokens": rng.randint(1, 99), "temperature": 0, "ignore_eos": True}
    room = rng.randint(1, 12)
    return kind, body | {
        "greedy": {},
        "shared prefix": {"prompt": [*range(1, rng.randint(30, 70)), *text(3)]},
        "disconnect": {"max_tokens": 200, "stream": True},
        "to the limit": {"prompt": text(MAX_MODEL_LEN - room), "max_tokens": room},
        "sampled": {"temperature": 1.5, "seed": rng.getrandbits(16), "n": 2, "max_tokens": 4},
        "grammar": {"structured_outputs": {"regex": PATTERN}, "max_tokens": 12, "ignore_eos": False},
        "logprobs": {"prompt_logprobs": 1, "max_tokens": 4},
    }[kind]


def send(client, request):
    """Raises unless the answer is what was asked for."""
    kind, body = request
    if kind == "disconnect":
        with client.stream("POST", "/v1/completions", json=body, timeout=TIMEOUT_SECONDS) as response:
            first = next(response.raise_for_status().iter_lines())
        assert "choices" in json.loads(first.removeprefix("data: ")), first
        return kind
    reply = client.post("/v1/completions", json=body, timeout=TIMEOUT_SECONDS).raise_for_status().json()
    assert reply["usage"]["completion_tokens"] == body["max_tokens"] * body.get("n", 1), reply
    assert kind != "grammar" or re.fullmatch(PATTERN, reply["choices"][0]["text"]), reply
    return kind


def server_mib():
    return sum(process.memory_info().rss for process in psutil.Process().children(recursive=True)) / 2**20


def soak(client):
    """Prints the figures, and returns the checks that failed."""
    before, start = DEMO["read_metrics"](client), time.monotonic()
    rng, sent, memory = random.Random(0), Counter(), []
    for index in range(PASSES):
        for concurrency, count in REQUESTS.items():
            with ThreadPoolExecutor(concurrency) as pool:
                sent.update(pool.map(partial(send, client), [draw(rng) for _ in range(count)]))
        memory.append(server_mib())
        seconds = time.monotonic() - start
        print(
            f"Pass {index + 1} of {PASSES}: {sent.total()} requests, {seconds:.0f} s, {memory[-1]:.1f} MiB", flush=True
        )

    after = DEMO["read_metrics"](client)
    print("Requests:", dict(sent))
    for name in ("replays_total", "padded_rows_total", "fallbacks_total", "audits_total", "captures_total", "graphs"):
        print(f"graph_proposer_{name}:", after[f"graph_proposer_{name}"])
    preemptions, rounds, accepted = (
        after[f"vllm:{name}_total"][""]
        for name in ("num_preemptions", "spec_decode_num_drafts", "spec_decode_num_accepted_tokens")
    )
    print(f"Preemptions: {preemptions:.0f}. Acceptance length: {1 + accepted / rounds:.2f}")
    audits, captures = after["graph_proposer_audits_total"], "graph_proposer_captures_total"
    checks = {
        "rounds were audited": audits.get("passed"),
        "no audit found a mismatch": not audits["mismatch"],
        "nothing was captured after start-up": after[captures][""] == before[captures][""],
        "every bucket replayed": sum(count > 0 for count in after["graph_proposer_replays_total"].values()) == 3,
        "requests were preempted": preemptions,
        "drafts were accepted": accepted,
        f"memory grew by at most {MAX_GROWTH_MIB} MiB": memory[-1] - memory[0] <= MAX_GROWTH_MIB,
    }
    return [name for name, holds in checks.items() if not holds]


def main():
    print("Starting vllm serve. The first start compiles three graphs.", flush=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        DEMO["serving"](command(Path(folder)), env=os.environ | ENVIRONMENT) as client,
    ):
        failed = soak(client)
    if failed:
        sys.exit(f"The soak failed. Not true: {'; '.join(failed)}.")
    print("The soak passed.")


if __name__ == "__main__":
    main()
