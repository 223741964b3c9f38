"""Start serve.sh, chat with it, show what the drafts did, and stop it. Then score it against stock's methods."""

import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

FIRST = "hi, where is the capital of France?"
MORE = [
    "Write a Python function that returns the square of a number.",
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse keeper.",
]
START_UP_LIMIT_SECONDS = 900
LABELS = "position", "bucket", "backend", "reason", "result"


@contextmanager
def log_shown_on_failure() -> Iterator[IO[bytes]]:
    """A file for vLLM's progress bars and warnings, which matter only if something fails."""
    with tempfile.TemporaryFile() as log:
        try:
            yield log
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read().decode(errors="replace"))
            raise


@contextmanager
def serving(command: Sequence[Any], **process: Any) -> Iterator[httpx.Client]:
    """Runs a `vllm serve` command on a free port. Its log is shown only if something fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log_shown_on_failure() as log, httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        server = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, **process)
        try:
            wait_until_healthy(server, client)
            yield client
        finally:
            server.terminate()
            server.wait()


def wait_until_healthy(server: subprocess.Popen[bytes], client: httpx.Client) -> None:
    deadline = time.monotonic() + START_UP_LIMIT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(1)
    raise RuntimeError("The server did not start. Its log is above.")


def chat(client: httpx.Client, question: str) -> str:
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 48}
    reply = client.post("/v1/chat/completions", json=request, timeout=300).raise_for_status().json()
    return f"> {question}\n{reply['choices'][0]['message']['content']}\n"


def read_metrics(client: httpx.Client) -> dict[str, dict[str, float]]:
    """Metric -> its position, bucket, backend, reason or result -> value."""
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(client.get("/metrics").raise_for_status().text):
        for name, labels, value, *_ in family.samples:
            label = next((labels[key] for key in LABELS if key in labels), "")
            metrics[name][label] = metrics[name].get(label, 0) + value
    return metrics


def main() -> None:
    print("Starting vllm serve. The first start downloads the model and compiles two graphs, which takes minutes.\n")
    with serving([Path(__file__).with_name("serve.sh")]) as client, ThreadPoolExecutor(len(MORE)) as pool:
        print(chat(client, FIRST))
        print(*pool.map(lambda question: chat(client, question), MORE), sep="\n")
        metrics = read_metrics(client)

    rounds = metrics["vllm:spec_decode_num_drafts_total"][""]
    accepted = metrics["vllm:spec_decode_num_accepted_tokens_per_pos_total"]
    verified = metrics["vllm:spec_decode_num_verified_tokens_per_pos_total"]
    print("Acceptance per position:", ", ".join(f"{accepted[each] / verified[each]:.0%}" for each in accepted))
    print(f"Acceptance length: {1 + sum(accepted.values()) / rounds:.2f} tokens a step")
    for title, name in (("Backend", "backend"), ("Self-check", "self_check")):
        print(f"{title}:", *(label for label, engines in metrics[f"graph_proposer_{name}"].items() if engines))
    for title, name in (("Replays by bucket", "replays"), ("Fallbacks by reason", "fallbacks")):
        counts = sorted(metrics[f"graph_proposer_{name}_total"].items())
        print(f"{title}:", ", ".join(f"{label}: {count:.0f}" for label, count in counts if count))


def score(*arguments: str) -> None:
    print("\nScoring a short head with a long lookup and history. This starts five engines.\n", flush=True)
    script = Path(__file__).with_name("score.py")
    with log_shown_on_failure() as log:
        subprocess.run([sys.executable, script, "--short", *arguments], stderr=log, check=True)


if __name__ == "__main__":
    main()
    score()
