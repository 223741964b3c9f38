"""Block drafts with sliding windows inside vllm-ascend's real engine: MiniMax-M3's, and one in two cache groups."""

import json
import random
from typing import NamedTuple

import pytest
import torch

from tests.ascend.support import minimax, models
from tests.ascend.support.engine import VOCAB, run_engines
from tests.ascend.support.rigs import BLOCK_SIZE, needs_stand_in
from tests.ascend.support.runs import rows
from tests.support.blocks import BlockReference, random_block
from tests.support.heads import Checkpoint

pytestmark = needs_stand_in  # each case picks its chip

LENGTH, WINDOW = 4 * BLOCK_SIZE, BLOCK_SIZE + 22
SHAPE = models.SHAPE | {"max_position_embeddings": LENGTH}
SMALL = [f"--max-model-len={LENGTH}", f"--max-num-batched-tokens={3 * BLOCK_SIZE}", "--num-gpu-blocks-override=40"]
SMALL += ["--skip-tokenizer-init", "--max-num-seqs=4", "--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}']


class Case(NamedTuple):
    chip: str
    reader: str
    target: Checkpoint
    draft: Checkpoint
    speculative: dict
    flags: list
    dtype: str = "float16"


def minimax_m3(chip, reader):
    """The flags are those of the vendor's commands for that chip, apart from parallelism and quantized weights."""
    speculative = {"method": "graph_dspark", "num_speculative_tokens": 7, "enforce_eager": True}
    case = Case(chip, reader, minimax.target(**SHAPE), minimax.draft(WINDOW, **SHAPE), speculative, [])
    flags = ["--disable-hybrid-kv-cache-manager", "--language-model-only"]
    if chip == "950":
        speculative["kv_cache_dtype"] = "bfloat16"
        return case._replace(flags=[*flags, "--kv-cache-dtype=fp8"], dtype="bfloat16")
    return case._replace(flags=[*flags, "--additional-config", '{"weight_nz_mode": 2}'])


def in_two_groups():
    mixed = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    draft, target = random_block("dflash", **SHAPE, **mixed, use_sliding_window=True, own=["lm_head"]), models.target()
    # With an audit stock has graphs too, and none is ever due.
    speculative = {"method": "graph_dflash", "num_speculative_tokens": 3, "speculator_options": {"audit": 10**6}}
    return Case("A2", "TndReader", target._replace(config=target.config | SHAPE), draft, speculative, [])


CASES = {
    "MiniMax-M3 on A2": minimax_m3("A2", "TndReader"),
    "MiniMax-M3 on A3": minimax_m3("A3", "TndReader"),  # vllm-ascend picks no FA3 for this draft
    "MiniMax-M3 on the 950": minimax_m3("950", "FlashAttnReader"),
    "two cache groups": in_two_groups(),
}
IN_EVERY_RUN = "MiniMax-M3 on A2"


def serve(case, folder):
    speculative = case.speculative | {"model": models.save(case.draft, folder / "draft")}
    arguments = [models.save(case.target, folder / "target"), "--speculative-config", json.dumps(speculative)]
    # One request is within its window, one takes its start over a block's edge, and one has left two blocks behind.
    lengths, rng = (9, WINDOW + BLOCK_SIZE - 5, WINDOW + 2 * BLOCK_SIZE + 20), random.Random(0)
    job = {
        "chip": case.chip,
        "serve": [*arguments, *case.flags, *SMALL, f"--dtype={case.dtype}"],
        "requests": [(rng.choices(range(VOCAB), k=length), 9) for length in lengths],
        "planted": ["minimax_without_cann"],
        "worker_extension_cls": "tests.ascend.support.block_recorder.BlockRecorder",
    }
    return run_engines({"engine": job}, folder)("engine")


@pytest.mark.parametrize("name", [x if x == IN_EVERY_RUN else pytest.param(x, marks=pytest.mark.soak) for x in CASES])
def test_drafts_match_the_reference_in_fewer_launches_than_stocks(name, tmp_path):
    case = CASES[name]
    run, k, dtype = serve(case, tmp_path), case.speculative["num_speculative_tokens"], getattr(torch, case.dtype)
    (report,) = run["ranks"]
    assert (report["operators"], report["reader"]) == ("FusedOperators", case.reader)
    assert run["check"]["served"]["by"] == "graph" and "steps down" not in run["log"]

    reference, histories, checked = BlockReference(case.draft.to(dtype), models.target(), k), {}, []
    for row in rows(run):
        text, history = run["texts"][row["request"]], histories.setdefault(row["request"], [])
        history[row["context"] :] = row["states"]
        if row["drafts"] and len(history) < len(text):  # async scheduling runs a step past a request's end
            scores = reference.scores(torch.stack(history), text[: len(history) + 1], row["drafts"][:-1])
            assert (scores.max(1).values - scores[range(k), row["drafts"]]).max() <= 24 * torch.finfo(dtype).eps
            checked.append(row)
    assert len(checked) >= 12 and any(row["rejected"] for row in checked)
    assert sum(row["drafts"] == row["stock"] for row in checked) >= 0.8 * len(checked)

    # The recorder has run each of our proposals under forbid_host_sync.
    steady = [step for step in report["steps"] if step["steady"]]
    ours, stocks = max(x["costs"]["launches"] for x in steady), min(x["stock_costs"]["launches"] for x in steady)
    print(f"\n{name}: {ours} launches, and stock {stocks}")
    assert ours < stocks
