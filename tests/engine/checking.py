"""Runs `graph-proposer check` with vLLM, and the engine that it speaks of."""

import io
import json
from contextlib import redirect_stdout

from graph_proposer.cli import main
from tests.engine.harness import MAX_MODEL_LEN, K
from tests.engine.live import greedy, live, text

AS_THE_ENGINE = "--dtype", "float32", "--max-model-len", str(MAX_MODEL_LEN), "--spec-tokens", str(K)


def check(*arguments):
    with redirect_stdout(io.StringIO()) as output:  # under capsys, vLLM's logger would keep a stream that gets closed
        try:
            main(["check", *filter(None, arguments), "--json", "--skip-tokenizer-init"])
        except SystemExit as stop:
            assert stop.code == 1
    return json.loads(output.getvalue())


def served(report):
    return report["served"] and (report["served"]["by"], report["served"]["reason"])


def engines_verdict(target, head, method, **settings):
    """Who drafted a request."""
    with live(target, head, f"graph_{method}", enforce_eager=True, compilation_config=None, **settings) as server:
        server.generate([(text(5), greedy(3))])
        backend, reason, *_ = server.state()
    return ("stock", reason) if backend == "stock" else ("graph", None)
