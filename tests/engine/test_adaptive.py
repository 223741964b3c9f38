"""Adaptive verification in our round, and the confidences that it goes by."""

from statistics import mean

import pytest
import torch

from tests.engine import models
from tests.engine.adaptive import ADAPTIVE, set_costs
from tests.engine.block_drafts import TARGET
from tests.engine.heads import HEADS
from tests.engine.long_lookups import HEAD_STEPS, SHORTEST, K, answer_to, long_engine, request, serve, speculator_of
from tests.support.blocks import BlockReference, random_block
from tests.support.inside import dispatcher_of
from tests.support.reference import Reference

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

PLAIN = {"head_steps": None, "lookup": None}


def with_confidence_head():
    draft = random_block("dspark", enable_confidence_head=True)
    weight = torch.randn(1, models.HIDDEN, generator=torch.Generator().manual_seed(0)) / 4
    draft.tensors.update({"confidence_head.proj.weight": weight, "confidence_head.proj.bias": torch.ones(1)})
    return draft


DRAFTS = {"eagle3": HEADS["some"], "dflash": random_block("dflash"), "dspark": with_confidence_head()}


def reference(method):
    return Reference(DRAFTS[method]) if method == "eagle3" else BlockReference(DRAFTS[method], TARGET, HEAD_STEPS)


def run(folders, folder, method, options, k, requests, **settings):
    draft = models.save(DRAFTS[method.removeprefix("graph_")], folder)
    speculative = ADAPTIVE | {"num_speculative_tokens": k}
    with long_engine(folders["target"], draft, method, options, speculative, **settings) as llm:
        llm.collective_rpc(set_costs, args=(0.1,))
        record = serve(llm, requests)
    assert list(record.texts.values()) == [prompt + answer_to(prompt, each.max_tokens) for prompt, each in requests]
    return record


def assert_close_where_both_drafted(ours, theirs, keep=lambda text: True):
    shared = sorted(filter(keep, ours.keys() & theirs.keys()))
    assert len(shared) >= 10
    torch.testing.assert_close(
        *([each[text][:HEAD_STEPS] for text in shared] for each in (ours, theirs)), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "method",
    ["eagle3", pytest.param("dspark", marks=pytest.mark.next_vllm), pytest.param("dflash", marks=pytest.mark.soak)],
)
def test_our_round_gives_the_confidences_that_stock_would(folders, tmp_path, method):
    requests = [request(seed) for seed in range(3)]
    stock = run(folders, tmp_path, method, None, HEAD_STEPS, requests)
    ours = run(folders, tmp_path, f"graph_{method}", PLAIN, HEAD_STEPS, requests)
    assert sum(count for (name, *_), count in ours.report["counts"].items() if name == "replays") > 5
    assert len({row.num_verified for row in ours.rows if row.start and row.drafts}) > 1
    assert_close_where_both_drafted(ours.by_text("confidences"), stock.by_text("confidences"))
    ours.assert_head_matches(reference(method))


@pytest.mark.parametrize("handed_over", [False, True], ids=["our round", "stock"])
def test_dsparks_own_confidences_stand_beside_lookups(folders, tmp_path, handed_over):
    requests = [request(seed) for seed in range(3)]
    stock = run(folders, tmp_path, "dspark", None, HEAD_STEPS, requests)
    ours = run(folders, tmp_path, "graph_dspark", None, K, requests, handed_over=handed_over)
    ours.assert_follows_the_rule(K, SHORTEST)
    heads, drafts = ours.by_text("head"), ours.by_text("drafts")
    assert_close_where_both_drafted(
        ours.by_text("confidences"), stock.by_text("confidences"), lambda text: drafts[text][:HEAD_STEPS] == heads[text]
    )


@pytest.mark.parametrize("handed_over", [False, True], ids=["our round", "stock"])
def test_confidences_are_true_and_each_request_gets_its_own_length(folders, tmp_path, handed_over):
    requests = [request(seed) for seed in range(24)]
    record = run(folders, tmp_path, "graph_eagle3", {"history": "shared"}, K, requests, handed_over=handed_over)
    record.assert_follows_the_rule(K, SHORTEST, capacity=1 << 18, unnamed="all")
    record.assert_head_matches(reference("eagle3"))
    assert {1, K} <= {row.num_verified for row in record.rows if row.start and row.drafts}

    judged = []  # (confidence, whether it was right) of each draft that has only right ones before it
    drafts = record.by_text("drafts")
    for text, confidences in list(record.by_text("confidences").items())[len(drafts) // 3 :]:
        for confidence, draft, token in zip(confidences, drafts[text], answer_to(text, K), strict=True):
            judged.append((confidence, draft == token))
            if draft != token:
                break
    sure, unsure = ([each for each in judged if (each[0] > 0.8) == is_sure] for is_sure in (True, False))
    for group in (sure, unsure):
        assert len(group) > 20 and abs(mean(each for each, _ in group) - mean(each for _, each in group)) < 0.15


def test_the_steps_that_vllm_times_hold_our_round(folders, monkeypatch):
    with long_engine(folders["target"], folders["some"], speculative=ADAPTIVE) as llm:
        dispatcher, replays = dispatcher_of(speculator_of(llm)), []
        monkeypatch.setattr(dispatcher, "replay", lambda lengths, bucket: replays.append(bucket))
        llm.collective_rpc(lambda worker: worker.model_runner._dummy_run(4, skip_eplb=True))
    assert replays == [4]


@pytest.mark.parametrize("budget", [1, 6, 13])
def test_the_host_admits_the_drafts_that_vllms_kernel_would(budget):
    from vllm.v1.worker.gpu.spec_decode.adaptive_verification import _assign_draft_token_budget_kernel as kernel

    from graph_proposer.host.adaptive import admit_likeliest

    confidences = torch.randint(3, (6, 4), generator=torch.Generator().manual_seed(1)) / 2  # with many ties
    slots, scratch = torch.tensor([5, 0, 3, 1, 2]), torch.empty(24, dtype=torch.int32)
    ours, theirs = (torch.tensor([4, 4, 0, 2, 4], dtype=torch.int32) for _ in range(2))
    admit_likeliest(confidences, slots, ours, budget, scratch)
    kernel[(1,)](confidences, 4, slots, theirs, scratch, 5, budget, NUM_STEPS=4, BLOCK_REQS=8, BLOCK_SIZE=32)
    assert ours.tolist() == theirs.tolist()
