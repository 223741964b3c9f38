"""Lookup's Triton kernels and a shortlist in vllm-ascend's engine, under a scheduler short of slots and of blocks."""

import random

import pytest

from tests.ascend.support import models
from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.rigs import needs_stand_in
from tests.support.lookup import looked_up

SHORTEST, BLOCK, LENGTH = 3, 128, 512
LISTED = [0, 2, *range(100, 200)]  # two of the four tokens that the head would draft


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("lookup"), random.Random(0)
    target, head = (
        models.save(each._replace(config=each.config | {"max_position_embeddings": LENGTH}), folder / name)
        for name, each in (("target", models.target()), ("head", models.head()))
    )

    def text(length):
        """The target writes only the first four tokens, and this has a few of them."""
        return rng.choices(range(4, 256), k=length - 30) + rng.choices(range(4), k=30)

    shared = text(2 * BLOCK + 2)
    requests = [*((text(BLOCK - 16), 20) for _ in range(3)), (shared, 5), ([*shared, 9], 6)]
    (folder / "list").write_text("\n".join(map(str, LISTED)))
    options = {"lookup": SHORTEST, "shortlist": str(folder / "list"), "quantization": "int8"}
    options |= {"strict": True, "buckets": [3]}
    job = {
        "model": target,
        "speculative_config": {
            "method": "graph_eagle3", "model": head, "num_speculative_tokens": K, "speculator_options": options,
        },
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [3]},
        "requests": requests, "max_model_len": LENGTH, "max_num_seqs": 3, "max_num_batched_tokens": 192,
        "async_scheduling": True, "num_gpu_blocks_override": 5, "scheduler_reserve_full_isl": False,
    }  # fmt: skip
    return run_engines({"lookup": job}, folder)("lookup")


def rows(run):
    return [row for step in run["ranks"][0]["steps"] for row in step["rows"]]


def test_the_scheduler_did_all_that_it_can_to_a_request(run):
    starts = {name: [row["context"] for row in rows(run) if row["request"] == name] for name in run["texts"]}
    assert any(each != sorted(each) for each in starts.values()), "no preemption"
    assert any(each[0] > 0 for each in starts.values()), "no prefix hit"
    assert any(not row["drafts"] and len(row["states"]) > K + 1 for row in rows(run)), "no chunked prefill"


@needs_stand_in
def test_lookups_kernels_do_not_compile_during_a_request(run):
    (report,) = run["ranks"]
    assert {"scan", "choose"} <= report["compiled_at_start_up"]
    assert not {"scan", "choose"} & {name for name, *_ in report["compiled_in_requests"]}


def test_drafts_follow_the_rule(run):
    checked = 0
    for row in rows(run):
        text, length = run["texts"][row["request"]], row["context"] + len(row["states"]) + 1
        if row["drafts"] and length <= len(text) and (expected := looked_up(text[:length], K, SHORTEST)):
            assert row["drafts"] == expected
            checked += 1
    assert checked >= 8


def test_the_other_drafts_are_from_the_list(run):
    drafts = set()
    for row in rows(run):
        text, length = run["texts"][row["request"]], row["context"] + len(row["states"]) + 1
        if length <= len(text) and not looked_up(text[:length], K, SHORTEST):
            drafts.update(row["drafts"])
    assert {0, 2} <= drafts <= set(LISTED)
