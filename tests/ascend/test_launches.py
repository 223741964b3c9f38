"""What a round launches beside stock's, with tensor parallelism and with experts. Each row has an engine."""

from pathlib import Path

import pytest

from tests.ascend.support import models
from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.families import widened
from tests.ascend.support.rigs import needs_stand_in
from tests.engine import families

pytestmark = [needs_stand_in, pytest.mark.soak]

DOCS = Path(__file__).parents[2] / "docs" / "performance.md"
FOUR_RANKS = {"tensor_parallel_size": 4}
FLASHCOMM = {"enable_expert_parallel": True, "additional_config": {"enable_flashcomm1": True}, "chip": "A3"}
# The head, the engine's settings, and the largest share of stock's launches that ours may have.
ROWS = {
    "EAGLE-3, one rank": ("eagle3", {}, 1 / 2),
    "EAGLE-3, TP 4": ("eagle3", FOUR_RANKS, 1 / 2),
    "Qwen3.5's dense MTP head, one rank": ("dense", {}, 0.52),
    "Qwen3.5's dense MTP head, TP 4": ("dense", FOUR_RANKS, 1 / 2),
    "Qwen3.5's MTP head with experts, one rank": ("experts", {}, 2 / 3),
    "Qwen3.5's MTP head with experts, TP 4 under FlashComm": ("experts", FOUR_RANKS | FLASHCOMM, 2 / 3),
}


def job(head, folder):
    # With an audit stock has graphs too, and none is ever due.
    speculative = {"num_speculative_tokens": K, "speculator_options": {"audit": 10**6}}
    if head == "eagle3":
        target = models.save(models.target(), folder / "target")
        speculative |= {"method": "graph_eagle3", "model": models.save(models.head(), folder / "head")}
    else:
        target, _ = widened(families.qwen3_5(experts=head == "experts")).save(folder)
        speculative |= {"method": "graph_mtp"}
    return {
        "model": target,
        "speculative_config": speculative,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [4]},
        "requests": [([1, 2, 3], 9), ([4, 5, 6], 9)],
        "planted": ["stock_may_capture", *([] if head == "eagle3" else ["vocabulary_of_qwen3_5"])],
        "then": "beside_stock",
    }


@pytest.mark.parametrize("row", ROWS)
def test_a_round_keeps_its_lead_and_the_docs_give_both_counts(tmp_path, row):
    head, settings, share = ROWS[row]
    run = run_engines({"engine": job(head, tmp_path) | settings}, tmp_path)("engine")
    assert run["self_check"] == "passed" and "differs from stock's" not in run["log"]
    ours = max(step["costs"]["launches"] for report in run["ranks"] for step in report["steps"] if step["steady"])
    stock = min(run["then"]["launches"])
    assert f"| {row} | {stock} | {ours} |" in DOCS.read_text()
    assert ours <= share * stock
