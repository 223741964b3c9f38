"""`graph-proposer check` on block drafts."""

import pytest
import torch

from tests.engine import models
from tests.product.checkpoints import HEAD, changed
from tests.product.test_check import check, only_problem, target  # noqa: F401
from tests.support.blocks import in_speculators_format, random_block

# ruff: noqa: F811

DFLASH, DSPARK = random_block("dflash"), random_block("dspark")
REDUCED = {"draft_vocab_size": 150, "own": ("lm_head",)}
CONFIDENCE = {"confidence_head.proj.weight": torch.ones(1, 64), "confidence_head.proj.bias": torch.ones(1)}


def with_dflash_config(**values):
    return changed(DFLASH, dflash_config=DFLASH.config["dflash_config"] | values)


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


@pytest.mark.parametrize(
    ("outcome", "code", "words", "draft"),
    [
        ("warning", "ambiguous_setting", "every row drafts", changed(DSPARK, sample_from_anchor=None)),
        ("warning", "ambiguous_setting", "to true", in_speculators_format(DSPARK, sample_from_anchor=None)),
        ("warning", "aux_order", "[3, 1]", with_dflash_config(target_layer_ids=[2, 0])),
        ("warning", "not_inspected", "DFlash2", changed(DFLASH, architectures=["DFlash2DraftModel"])),
        ("warning", "not_inspected", "Speculator", in_speculators_format(DFLASH, speculators_model_type="dflash2")),
        ("refused", "aux_layers", "[9] do not exist", with_dflash_config(target_layer_ids=[0, 8])),
        ("refused", "aux_layers", "repeat", with_dflash_config(target_layer_ids=[2, 2])),
        ("refused", "aux_layers", "does not say", with_dflash_config(target_layer_ids=None)),
        ("refused", "wrong_shape", "'fc.weight'", with_dflash_config(target_layer_ids=[0, 2, 4])),
        ("refused", "missing_setting", "mask_token_id is 256", with_dflash_config(mask_token_id=256)),
        ("refused", "missing_tensors", "markov_w2", changed(DSPARK, without=["markov_w2"])),
        ("refused", "missing_d2t", "150", changed(random_block("dflash", **REDUCED), without=["d2t"])),
        ("refused", "cannot_share", "own lm_head", random_block("dflash", draft_vocab_size=150)),
        ("refused", "wrong_width", "hidden size 128", random_block("dflash", hidden_size=128)),
    ],
)
def test_problems(check, target, tmp_path, outcome, code, words, draft):
    found = only_problem(check(target, models.save(draft, tmp_path)))
    assert found[:2] == (outcome, code) and words in found[2]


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
