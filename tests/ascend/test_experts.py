"""Qwen3.5's heads on sequence-parallel and data-parallel ranks, inside vllm-ascend's engine."""

import pytest
import torch

from tests.ascend.support.engine import K, run_engines, workload
from tests.ascend.support.families import widened
from tests.ascend.support.rigs import needs_stand_in
from tests.engine import families

pytestmark = needs_stand_in

TIE = 24 * torch.finfo(torch.float16).eps
# Three rows do not split evenly over two ranks.
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [3]}
FLASHCOMM = {"enable_flashcomm1": True}
RECOMPUTE = {"scheduler_config": {"recompute_scheduler_enable": True}}  # with which a consumer's target needs no vote
CONSUMER = {
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "chip": "A3",
    "kv_transfer_config": {
        "kv_connector": "NotingConnector",
        "kv_connector_module_path": "tests.ascend.support.connector",
        "kv_role": "kv_consumer",
    },
}
# Whether the head has experts, the engine's settings, and an operator that shows how the experts exchange tokens.
CASES = {
    "dense, in the NZ format": (
        False,
        {"tensor_parallel_size": 2, "additional_config": FLASHCOMM | {"weight_nz_mode": 2}},
        None,
    ),
    "consumers on MC2": (
        True,
        CONSUMER | {"tensor_parallel_size": 2, "additional_config": FLASHCOMM | RECOMPUTE},
        "npu_moe_distribute_dispatch_v2",
    ),
    "consumers on fused MC2": (
        True,
        CONSUMER | {"additional_config": RECOMPUTE | {"enable_fused_mc2": 1}},
        "dispatch_ffn_combine",
    ),
    "all-gather": (
        True,
        {"tensor_parallel_size": 2, "enable_expert_parallel": True, "additional_config": FLASHCOMM},
        "npu_moe_init_routing_v2",
    ),
}
IN_CI = ("consumers on MC2",)
NAMES = [pytest.param(name, marks=() if name in IN_CI else pytest.mark.soak) for name in CASES]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("experts"), {}
    # The first rank gets two requests, and the second outlasts it. So each is idle, or decodes beside a prompt.
    requests = [(prompt, count) for (prompt, _), count in zip(workload(), (6, 14, 5), strict=True)]
    for name, (has_experts, settings, _) in CASES.items():
        target, _ = widened(families.qwen3_5(experts=has_experts)).save(folder / name)
        speculative = {"method": "graph_mtp", "num_speculative_tokens": K}
        jobs[name] = settings | {"model": target, "speculative_config": speculative, "requests": requests}
        jobs[name] |= {"max_num_seqs": 3, "compilation_config": GRAPHS, "judged": True}
        jobs[name]["then"] = None if name in IN_CI else "held_to_stock"
    return run_engines(jobs, folder)


@pytest.mark.parametrize("name", NAMES)
def test_every_rank_replays_the_drafts_of_vllm_ascends_module(engine, name):
    run, (_, settings, exchange) = engine(name), CASES[name]
    assert run["self_check"] == "passed" and len(run["shortfalls"]) >= 8 * K and max(run["shortfalls"]) <= TIE
    assert ("FlashComm1 is disabled" in run["log"]) != ("enable_flashcomm1" in settings["additional_config"])
    assert exchange is None or f"'{exchange}': {K}" in run["log"]
    for report in run["ranks"]:
        assert (report["handed_over"], report["backend"], report["buckets"]) == (None, "acl", [3])
        assert all(step["costs"]["replays"] == 1 for step in report["steps"] if step["steady"])
    steps = [step for report in run["ranks"] for step in report["steps"]]
    assert len({row["rejected"] for step in steps if step["steady"] for row in step["rows"]}) > 1


@pytest.mark.soak
@pytest.mark.parametrize("name", [name for name in CASES if name not in IN_CI])
def test_the_round_agrees_with_stock_on_real_steps(engine, name):
    run = engine(name)
    assert sum(run["then"]["graph_proposer_stock_rounds_total"].values()) >= 2
    assert "differs from stock's" not in run["log"]


def test_an_idle_rank_replays_the_round_for_the_other_ranks_tokens(engine):
    for report in engine("consumers on MC2")["ranks"]:
        own_replays = sum(step["costs"].get("replays", 0) for step in report["steps"])
        assert report["replays"] - own_replays == report["idle_steps"] > 0
