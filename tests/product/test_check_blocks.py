"""`graph-proposer check` on block drafts."""

import pytest
import torch

from tests.engine import models
from tests.product.checkpoints import DFLASH, DFLASH2_WITHOUT_SIZES, DSPARK, HEAD, REDUCED, changed, only_problem
from tests.support.blocks import in_speculators_format, random_block

CONFIDENCE = {"confidence_head.proj.weight": torch.ones(1, 64), "confidence_head.proj.bias": torch.ones(1)}


@pytest.mark.parametrize(
    ("family", "draft", "trained_k"),
    [
        ("dflash", DFLASH, 3),
        ("dflash", in_speculators_format(random_block("dflash", **REDUCED, attention_bias=True)), 3),
        ("dspark", changed(DSPARK, CONFIDENCE, architectures=["DSparkDraftModel"], enable_confidence_head=True), 4),
        ("dspark", in_speculators_format(random_block("dspark", **REDUCED, sample_from_anchor=False)), 3),
    ],
)
def test_sound_drafts(check, target, tmp_path, family, draft, trained_k):
    report = check(target, models.save(draft, tmp_path))
    assert (report["family"], report["problems"]) == (family, [])
    assert (report["aux_layers"]["ids"], report["block"]["trained_k"]) == ([1, 3], trained_k)


@pytest.mark.parametrize("draft", DFLASH2_WITHOUT_SIZES, ids=["its own format", "speculators"])
def test_dflash2_has_only_its_settings_checked(check, target, tmp_path, draft):
    refusal, _ = check(target, models.save(draft, tmp_path))["problems"]
    assert (refusal["code"], refusal["stops_start_up"]) == ("missing_setting", True)
    sizes = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    sizes = {"dflash_config": draft.config["dflash_config"] | sizes} if "dflash_config" in draft.config else sizes
    report = check(target, models.save(changed(draft, **sizes, block_size=8), tmp_path))
    assert only_problem(report)[:2] == ("warning", "not_inspected") and report["block"]["trained_k"] == 7


@pytest.mark.parametrize(
    ("method", "draft", "right"),
    [("eagle3", DFLASH, "dflash"), ("dflash", DSPARK, "dspark"), ("dspark", HEAD, "eagle3")],
)
def test_the_wrong_method(check, target, tmp_path, method, draft, right):
    _, code, words = only_problem(check(target, models.save(draft, tmp_path), "--method", method))
    assert code == "wrong_method" and f'"graph_{right}"' in words


def test_a_dspark_draft_inside_its_target_is_not_taken_for_another_family(check, tmp_path):
    """As DeepSeek-V4 ships its own."""
    assert only_problem(check(models.save(models.target(), tmp_path), "--method", "dspark"))[:2] == (
        "warning",
        "not_inspected",
    )
