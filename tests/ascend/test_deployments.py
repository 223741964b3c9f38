"""The vendor's commands for today's models with `graph_` before the method, each on a tiny model and on its chip."""

import json
import random
from functools import cache
from pathlib import Path
from statistics import median

import pytest
import torch

from tests.ascend.support import families, models, modelslim
from tests.ascend.support.deployments import DENSE, DSPARK, EAGER, EAGER_DRAFT, EAGLE3, LEFT_TO_STOCK, MOE, SERVED
from tests.ascend.support.engine import VOCAB, run_engines
from tests.ascend.support.examples import serve_arguments
from tests.ascend.support.rigs import needs_stand_in
from tests.support.blocks import BlockReference, random_block

pytestmark = needs_stand_in

IN_EVERY_RUN = "27B in MXFP8", "35B on the 950, consumer"
CASES = [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.soak) for name in SERVED]
LENGTH = 640
SMALL = [
    *("--max-model-len", str(LENGTH), "--max-num-seqs", "4", "--dp-sync-interval", "2"),
    *("--kv-cache-memory-bytes", str(64 << 20), "--dtype", "bfloat16", "--skip-tokenizer-init"),
]
TIE = 24 * torch.finfo(torch.bfloat16).eps
WINDOW = {"use_sliding_window": True, "sliding_window": 200, "layer_types": ["sliding_attention"] * 2}
M3_DRAFT = random_block("dspark", **models.SHAPE | WINDOW | {"max_position_embeddings": LENGTH, "block_size": 7})
M3_DRAFT.config["dflash_config"] = {"use_swa": True, "swa_window_size": 200, "causal": False}
M3_DRAFT.tensors["markov_head.markov_w2.weight"][4:] = 0  # so that it chooses among the target's four tokens


def requests(longest):
    """The long prompt has two chunks, and its answer crosses the edge of a block."""
    rng = random.Random(0)
    return [(rng.choices(range(VOCAB), k=length), count) for length, count in ((1, 12), (longest, 10), (20, 7))]


def save_models(deployment, folder):
    """Returns the folders of the target and of any head beside it."""
    head, with_value_scales = deployment.head, deployment.cache == "mxfp8"
    if head in (DENSE, MOE):
        config, tensors = families.widened(families.hybrid_qwen3_5(experts=head == MOE)).target
        target = families.with_vision(models.Checkpoint(config | {"max_position_embeddings": LENGTH}, tensors))
        return modelslim.save(target, folder / "target", in_int8=True, with_value_scales=with_value_scales), None
    if head == EAGLE3:
        target, draft = models.target_like("Qwen3ForCausalLM"), models.head()
        draft.config["max_position_embeddings"] = LENGTH
    else:
        target, draft = models.target_like("Qwen3MoeForCausalLM"), M3_DRAFT
        # With this key, vllm-ascend picks the draft's attention as it does beside MiniMax-M3.
        target.config["supports_dspark_device_length_flash_attn"] = deployment.chip == "950"
    return modelslim.save(target, folder / "target", in_int8=False), models.save(draft, folder / "head")


def add_keys(arguments, flag, **keys):
    index = arguments.index(flag) + 1
    arguments[index] = json.dumps(json.loads(arguments[index]) | keys)


def sequel_of(deployment):
    if deployment == SERVED["27B in MXFP8"]:
        return "beside_stock_and_spoilt"
    # Experts on several ranks are slow here, and test_experts.py holds such rounds to stock.
    return "stocks_launches" if deployment.head == MOE and deployment.parallel else "beside_stock"


def job(deployment, folder):
    target, head = save_models(deployment, folder)
    example = deployment.example
    arguments = serve_arguments(example, MODEL=target) if example else [target, *deployment.flags(head)]
    longest = (512 if deployment.cache == "mxfp8" else 256 if deployment.head == DSPARK else 128) - 4
    arguments += [*deployment.rank_flags(), *SMALL, "--max-num-batched-tokens", str(longest * 2 // 3)]
    # With an audit stock has graphs too, and none is ever due.
    add_keys(arguments, "--speculative-config", speculator_options={"audit": 10**6})
    add_keys(arguments, "--compilation-config", cudagraph_capture_sizes=[4 * (deployment.k + 1)])
    if deployment.head in (DENSE, MOE):
        arguments += ["--language-model-only", "--no-enable-prefix-caching"]
    planted = ["stock_may_capture"]
    if "PIECEWISE" in deployment.graphs:
        planted.append("eager_pieces")
    if (deployment.head, deployment.chip) == (DSPARK, "950"):
        planted.append("lengths_on_the_device")
    return {
        "chip": deployment.chip,
        "environment": {"VLLM_KV_CACHE_LAYOUT": "HND"} if deployment.cache == "HND" else {},
        "serve": arguments,
        "requests": requests(longest),
        # DSpark's tiny target would repeat itself, and so accept as many drafts in every step.
        "sampling": {"temperature": 2.0, "top_k": 2, "seed": 0} if deployment.head == DSPARK else None,
        "planted": planted,
        "judged": deployment.head != DSPARK,
        "then": sequel_of(deployment),
    }


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    @cache
    def run(name):
        folder, deployment = tmp_path_factory.mktemp("deployment"), (SERVED | LEFT_TO_STOCK)[name]
        return run_engines({"engine": job(deployment, folder) | {"only_check": name not in SERVED}}, folder)("engine")

    return run


def reader_for(deployment):
    """It calls the operator that stock does."""
    if (deployment.head, deployment.chip) == (DSPARK, "950"):
        return "FlashAttnReader"
    return {"mxfp8": "Mxfp8Reader", "HND": "HeadsFirstReader", None: "TndReader"}[deployment.cache]


def shortfalls_of_blocks(run, k):
    """How far each draft's score is below the best, by the reference that shares no code with the package."""
    reference, histories = BlockReference(M3_DRAFT.to(torch.bfloat16), models.target(), k), {}
    for row in (row for report in run["ranks"][::2] for step in report["steps"] for row in step["rows"]):
        history, text = histories.setdefault(row["request"], []), run["texts"][row["request"]]
        history[row["context"] :] = row["states"]
        if row["drafts"] and len(history) < len(text):
            scores = reference.scores(torch.stack(history), text[: len(history) + 1], row["drafts"][:-1])
            yield from (scores.max(1).values - scores[range(k), row["drafts"]]).tolist()


@pytest.mark.parametrize("name", CASES)
def test_a_command_is_served_by_our_round(engine, name):
    deployment, run = SERVED[name], engine(name)
    has_graphs = deployment.graphs not in (EAGER, EAGER_DRAFT)
    assert len(run["ranks"]) == 2 ** len(deployment.rank_flags())
    for report in run["ranks"]:
        assert (report["handed_over"], report["operators"]) == (None, "FusedOperators")
        assert (report["reader"], report["buckets"]) == (reader_for(deployment), [4] if has_graphs else [])
        assert bool(report["replays"]) == has_graphs
    assert "steps down" not in run["log"] and "differs from stock's" not in run["log"]
    if sequel_of(deployment) != "stocks_launches":
        assert run["then"]["metrics"]["graph_proposer_stock_rounds_total"]["eager"] >= 1, "no step was held to stock"

    served = run["check"]["served"]
    assert (served["by"], "with no graphs" not in served["summary"]) == ("graph", has_graphs)

    steps = [step for report in run["ranks"] for step in report["steps"]]
    shortfalls = run["shortfalls"] or list(shortfalls_of_blocks(run, deployment.k))
    assert len(shortfalls) >= 8 * deployment.k and max(shortfalls) <= TIE
    assert len({row["rejected"] for step in steps if step["steady"] for row in step["rows"]}) > 1
    assert any(row["context"] > 0 and len(row["states"]) > 30 for step in steps for row in step["rows"]), "no chunk"
    assert all(len(step["rows"]) < 4 for step in steps), "a graph has four rows, so each replay is padded"

    # The recorder has run each of these steps under forbid_host_sync. Another data-parallel rank may have had a prompt.
    ours = [step["costs"]["launches"] for step in run["ranks"][0]["steps"] if step["steady"]]
    ours, stocks = (median if "dp" in deployment.parallel else max)(ours), min(run["then"]["launches"])
    print(f"\n{name}: ours {ours}, stock {stocks}, largest shortfall {max(shortfalls):.3f} of {len(shortfalls)}")
    assert ours < stocks


def test_the_self_check_sees_faults_through_the_rounding_of_an_mxfp8_cache(engine):
    faults = engine("27B in MXFP8")["then"]["faults"]
    assert faults["sound"] is None and faults["is restored"]
    for name in ("lse in base 2", "twice the weight", "no scales of keys"):
        assert "a long context's attention off by" in faults[name]
    assert "attention in layer 0 off by" in faults["a tail scaled by 1.1"]


@pytest.mark.soak
@pytest.mark.parametrize("reason", LEFT_TO_STOCK)
def test_check_foretells_a_hand_over(engine, reason):
    served = engine(reason)["check"]["served"]
    assert (served["by"], served["reason"]) == ("stock", reason)


def test_the_manual_gives_the_count():
    served, left = (sum(each.commands for each in table.values()) for table in (SERVED, LEFT_TO_STOCK))
    assert f"{served} of the {served + left} commands" in (Path(__file__).parents[2] / "docs" / "ascend.md").read_text()
