"""What `graph-proposer tune` predicts, against real servers with its line and with no speculation, in turns."""

import argparse
import json
import os
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from typing import Any

import httpx
from acceptance import HERE, PROMPTS, REVISIONS, TARGET
from demo import serving

SIZES, MAX_TOKENS = (1, 4, 8), 64
FLAGS = ["--revision", REVISIONS[TARGET], "--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "8"]
FLAGS += ["--no-enable-prefix-caching", "-cc.decode_cudagraph_capture_request_sizes", json.dumps(SIZES)]


def tune() -> Any:
    own = ["--prompts", HERE / "unseen_prompts.txt", "--temperature", "0", "--max-tokens", str(MAX_TOKENS), "-k", "3"]
    command = ["graph-proposer", "tune", TARGET, HERE, *own, "--turns", "3", "--json", *FLAGS]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def ask(server: httpx.Client, prompt: str) -> tuple[int, float]:
    """The answer's tokens and seconds."""
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": MAX_TOKENS}
    start = time.perf_counter()
    reply = server.post("/v1/chat/completions", json=request, timeout=300).raise_for_status().json()
    return reply["usage"]["completion_tokens"], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speculative-config", required=True, help="as an earlier run of tune printed it")
    config = parser.parse_args().speculative_config
    os.environ.update(GRAPH_PROPOSER_HOST="1", VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    serve, answers = ["vllm", "serve", TARGET, "--host", "127.0.0.1", *FLAGS], defaultdict(list)
    with serving([*serve, "--speculative-config", config]) as speculating, serving(serve) as plain:

        def load(prompts: list[str]) -> None:
            for size, (name, server) in product(SIZES, {"speculating": speculating, "plain": plain}.items()):
                with ThreadPoolExecutor(size) as pool:
                    some = prompts[::3] if size == 1 else islice(cycle(prompts), max(len(prompts), 2 * size))
                    answers[size, name] += pool.map(partial(ask, server), some)

        load(PROMPTS[::2])
        report = tune()
        print(json.dumps(report["batches"]), flush=True)
        load(PROMPTS[1::2])

    for batch in report["batches"]:
        size = batch["size"]
        k = next(k for _, last, k in json.loads(config)["num_speculative_tokens_per_batch_size"] if size <= last)
        for name, row in (("speculating", batch["by_k"][k]), ("plain", batch["no_speculation"])):
            tokens, seconds = map(sum, zip(*answers[size, name], strict=True))
            real, predicted = size * tokens / seconds, row["tokens_per_second"]
            print(f"batch {size}, {name}: {real:.1f} tokens/s, predicted {predicted:.1f} ({predicted / real - 1:+.0%})")


if __name__ == "__main__":
    main()
