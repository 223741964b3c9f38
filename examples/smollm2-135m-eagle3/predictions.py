"""What `graph-proposer tune` predicts, against a real server with its line or with no speculation.

A shared machine's speed drifts within a minute, so the server gets its turn in the middle of each of tune's.
"""

import argparse
import io
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

import httpx
from acceptance import HERE, PROMPTS, REVISIONS, TARGET
from demo import read_metrics, serving

SIZES = 1, 4, 8
MAX_TOKENS = 64
TURNS = 6
K = 3
FLAGS = ["--revision", REVISIONS[TARGET], "--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "8"]
FLAGS += ["--no-enable-prefix-caching", "-cc.decode_cudagraph_capture_request_sizes", json.dumps(SIZES)]


def ask(server: httpx.Client, prompt: str) -> None:
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": MAX_TOKENS}
    server.post("/v1/chat/completions", json=request, timeout=300).raise_for_status()


def reading(server: httpx.Client) -> Counter[str]:
    return Counter(tokens=read_metrics(server)["vllm:generation_tokens_total"][""], seconds=time.perf_counter())


def load(server: httpx.Client, size: int, prompts: Iterator[str]) -> Counter[str]:
    """Tokens and seconds while the server has `size` requests: from the first answer until the prompts run out."""
    timed = max(size, len(PROMPTS) // TURNS)
    with ThreadPoolExecutor(size) as pool:
        answers = as_completed([pool.submit(ask, server, prompt) for prompt in islice(prompts, timed + size)])
        next(answers).result()
        start = reading(server)
        for answer in islice(answers, timed):
            answer.result()
        return reading(server) - start


def tune(server_turn: Any) -> Any:
    """Tunes the head alone. Its last engine runs in this process, and times every k up to K."""
    from graph_proposer.cli import main
    from graph_proposer.cli.tune import search, trial
    from graph_proposer.engine.commands.tune_engine import TuneEngine

    time_round, in_own_process = TuneEngine.time_round, trial.in_own_process

    def after_the_server(engine: TuneEngine, k: int | None) -> Any:
        if k == 1:
            server_turn(engine.batch_size)
        return time_round(engine, k)

    def last_one_here(work: Any, plan: trial.Plan) -> Any:
        return in_own_process(work, plan) if plan.variants else work(plan)

    own = ["--prompts", str(HERE / "unseen_prompts.txt"), "--temperature", "0", "--max-tokens", str(MAX_TOKENS)]
    own += ["-k", str(K), "--turns", str(TURNS), "--no-rivals", "-sc.speculator_options.lookup", "false", "--json"]
    with (
        patch.object(TuneEngine, "time_round", after_the_server),
        patch.object(trial, "in_own_process", last_one_here),
        patch.object(search, "finalist", lambda estimate: estimate.with_k(K)),
        redirect_stdout(io.StringIO()) as report,
    ):
        main(["tune", TARGET, str(HERE), *own, *FLAGS])
    return json.loads(report.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speculative-config", type=json.loads, help="with no lookup and k up to 3; default: none")
    config = parser.parse_args().speculative_config
    os.environ.update(GRAPH_PROPOSER_HOST="1", VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    speculation = ["--speculative-config", json.dumps(config)] if config else []
    served, prompts = defaultdict(Counter), defaultdict(partial(cycle, PROMPTS))
    with serving(["vllm", "serve", TARGET, "--host", "127.0.0.1", *FLAGS, *speculation]) as server:
        report = tune(lambda size: served[size].update(load(server, size, prompts[size])))

    for batch in report["batches"]:
        size, row = batch["size"], batch["no_speculation"]
        if config:
            schedule = config.get(
                "num_speculative_tokens_per_batch_size", [[1, size, config["num_speculative_tokens"]]]
            )
            row = batch["by_k"][next(k for _, last, k in schedule if size <= last)]
        real, predicted = served[size]["tokens"] / served[size]["seconds"], row["tokens_per_second"]
        print(f"batch {size}: {real:.1f} tokens/s, predicted {predicted:.1f} ({predicted / real - 1:+.0%})")


if __name__ == "__main__":
    main()
