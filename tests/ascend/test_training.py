"""Rollouts, sleep and updates in vllm-ascend's engine, with int8. From the third step on, a sleep drops graphs."""

import pytest
import torch

from tests.ascend.support.engine import K, run_engines
from tests.ascend.support.runs import assert_drafts_match_the_reference
from tests.ascend.support.sequels import Trainer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    trainer, options = Trainer(folder), {"quantization": "int8", "strict": True}
    speculative = {"method": "graph_eagle3", "model": trainer.saved("draft"), "num_speculative_tokens": K}
    job = {
        "model": trainer.saved("target"),
        "speculative_config": speculative | {"speculator_options": options},
        "enable_sleep_mode": True,
        "weight_transfer_config": {"backend": "files"},
        "additional_config": {"rl_config": {"enabled": True}},
        "planted": ["file_transfer"],
        "requests": [([1], 1)],
        "then": "reinforcement_learning",
    }
    return run_engines({"training": job}, folder)("training")


def in_int8(head):
    """Each linear layer as the nearest multiples of its rows' scales."""

    def rounded(weight):
        scale = (weight.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(weight.dtype).tiny).float()
        return (weight / scale).round() * scale

    config, tensors = head.to(torch.float16)
    linear = {name: rounded(x) for name, x in tensors.items() if x.dim() == 2 and "embed" not in name}
    return head._replace(config=config, tensors=tensors | linear)


def counts(run, stage, name):
    return {label: value for label, value in run["then"][stage]["metrics"][f"graph_proposer_{name}"].items() if value}


@pytest.mark.parametrize(("trained", "before"), [("draft", "both"), ("target", "draft"), ("both", "target")])
def test_drafts_follow_the_new_weights(run, trained, before):
    rollouts = run["then"][trained]
    assert_drafts_match_the_reference(rollouts, head=in_int8(rollouts["head"]), least=4)
    with pytest.raises(AssertionError, match=r"after \d+"):  # so a stale copy would show
        assert_drafts_match_the_reference(rollouts, head=in_int8(run["then"][before]["head"]), least=4)
    assert counts(run, trained, "backend") == {"acl": 1} and counts(run, trained, "graphs") == {"1": 1, "4": 1}


def test_an_update_is_audited_and_only_a_sleep_that_drops_the_graphs_leads_to_a_capture(run):
    assert [counts(run, stage, "captures_total")[""] for stage in ("start", "draft", "target", "both")] == [2, 2, 2, 4]
    assert counts(run, "start", "audits_total") == {} and set(counts(run, "draft", "audits_total")) == {"passed"}
    assert run["then"]["released"] == [[1, 4], []]


def test_a_retired_graph_does_not_come_back_with_a_wake(run):
    for stage in ("bucket 1 spoilt", "woken without 1"):
        assert counts(run, stage, "backend") == {"acl: audit": 1} and counts(run, stage, "graphs") == {"4": 1}
        assert_drafts_match_the_reference(run["then"][stage], head=in_int8(run["then"][stage]["head"]), least=2)


def test_with_no_graph_left_stock_drafts_and_gets_its_graphs_at_the_next_wake(run):
    assert counts(run, "bucket 4 spoilt", "backend") == counts(run, "woken without 4", "backend") == {"stock: audit": 1}
    assert set(counts(run, "bucket 4 spoilt", "stock_rounds_total")) == {"eager"}
    assert "takes over with no graphs" in run["log"] and counts(run, "woken without 4", "stock_rounds_total")["full"]
    assert run["then"]["woken without 4"]["texts"].popitem()[1] == run["then"]["woken without 1"]["texts"].popitem()[1]
