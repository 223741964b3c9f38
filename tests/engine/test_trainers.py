"""Drafts whose config alone would make vLLM run them otherwise than they were trained.

The reference is given the draft as it was trained, and the engine is given it as its trainer saves it.
"""

from unittest.mock import patch

import pytest
import torch

from tests.engine import harness, models, training
from tests.engine.harness import K, engine, run_workload
from tests.engine.live import text
from tests.engine.wiring import EMBEDDING, LM_HEAD, save_random, with_tensors
from tests.product.checkpoints import HEAD, changed, speculators
from tests.support.blocks import BlockReference, in_speculators_format, random_block
from tests.support.heads import TINY, Checkpoint, random_head

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:invalid value encountered")]

TARGET, DFLASH, DSPARK = models.target(), random_block("dflash"), random_block("dspark")
WAVES = [[(text(length, length), 12) for length in (5, 24)]]
OURS, STOCK = {"options": {"strict": True, "buckets": [2]}}, {"enable_lora": True}
OF_QWEN3_5 = {"rope_type": "default", "rope_theta": TINY["rope_theta"], "partial_rotary_factor": 0.25}
M_ROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
Z_LAB = {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
SLIDING = {"sliding_window": 20, "use_sliding_window": True}
MIXED = random_block("dflash", **SLIDING, layer_types=["sliding_attention", "full_attention"])
BOTH_WAYS = random_block("dspark", **SLIDING, layer_types=["sliding_attention"] * 2, causal=False)


def drafting(target, saved, folder, method, settings):
    with engine(str(target), models.save(saved, folder / "draft"), f"graph_{method}", **settings) as llm:
        run = run_workload(llm, WAVES)
    assert (run.report["handed_over"] is None) == ("options" in settings)
    return run


def assert_drafts_as(run, trained, target=TARGET):
    if "block_size" not in trained.config:
        return run.assert_matches_reference(trained)
    with patch.object(harness, "Reference", lambda _: BlockReference(trained, target, K)):
        run.assert_matches_reference(None)


# The method, the draft as it was trained and as it is saved, and who drafts.
SAVED = {
    "rotation, speculators": (
        "dflash",
        DFLASH,
        in_speculators_format(changed(DFLASH, rope_parameters=OF_QWEN3_5)),
        OURS,
    ),
    "rotation, z-lab, on stock": ("dflash", DFLASH, changed(DFLASH, partial_rotary_factor=0.25, **Z_LAB), STOCK),
    "rotation, DeepSpec": ("dspark", DSPARK, changed(DSPARK, rope_parameters=OF_QWEN3_5 | M_ROPE, num_anchors=8), OURS),
    "rotation, EAGLE-3": (
        "eagle3",
        HEAD,
        speculators(TINY | {"hidden_act": "silu", "rope_parameters": OF_QWEN3_5}, norm_before_residual=False),
        OURS,
    ),
    "rotation, from the target's flags": (
        "dflash",
        DFLASH,
        DFLASH,
        OURS | {"hf_overrides": {"rope_parameters": OF_QWEN3_5}},
    ),
    "causality, full layers": ("dflash", DFLASH, in_speculators_format(DFLASH, sliding_window_non_causal=False), OURS),
    "causality, mixed layers": ("dflash", MIXED, in_speculators_format(MIXED, sliding_window_non_causal=False), OURS),
    "causality, DSpark": ("dspark", BOTH_WAYS, in_speculators_format(BOTH_WAYS), OURS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_key_that_training_did_not_use_as_vllm_does(folders, tmp_path, name):
    method, trained, saved, settings = SAVED[name]
    assert_drafts_as(drafting(folders["target"], saved, tmp_path, method, settings), trained)


GEMMA = {"hidden_size_per_layer_input": 0, "global_head_dim": 32, "sliding_window": 64}


@pytest.mark.parametrize(
    ("kind", "shape", "saved", "is_scaled", "settings"),
    [
        ("gemma4_text", GEMMA, DFLASH, True, OURS),
        ("gemma4_text", GEMMA, DFLASH, True, STOCK),
        ("gemma4_text", GEMMA, in_speculators_format(DFLASH), False, OURS),
        ("gemma3_text", {}, DFLASH, True, OURS | {"model_impl": "transformers"}),
        ("gemma3_text", {}, in_speculators_format(DFLASH), False, OURS | {"model_impl": "transformers"}),
    ],
    ids=["ours", "stock", "speculators", "Transformers backend", "speculators, Transformers backend"],
)
def test_a_target_that_scales_its_embedding(tmp_path, kind, shape, saved, is_scaled, settings):
    """z-lab's code calls the target's embedding module, and speculators copies its table."""
    model = save_random(kind, tmp_path / "target", **shape)
    module = model.get_input_embeddings()
    table = module(torch.arange(models.VOCAB)) if is_scaled else module.weight
    shared = Checkpoint({}, {EMBEDDING: table.detach(), LM_HEAD: model.lm_head.weight.detach()})
    assert_drafts_as(drafting(tmp_path / "target", saved, tmp_path, "dflash", settings), DFLASH, shared)


def test_a_scale_that_the_config_gives(folders, tmp_path):
    saved = random_block("dflash", dflash_config={"input_embedding_scale": 0.25})
    shared = with_tensors(TARGET, {f"model.{EMBEDDING}": TARGET.tensors[f"model.{EMBEDDING}"] / 4})
    assert_drafts_as(drafting(folders["target"], saved, tmp_path, "dflash", OURS), DFLASH, shared)


REDUCED = {"draft_vocab_size": 150, "own": ("lm_head",)}


@pytest.mark.parametrize(
    ("method", "draft"),
    [
        ("dspark", random_block("dspark", **REDUCED)),
        ("dflash", random_block("dflash", **REDUCED)),
        ("eagle3", with_tensors(random_head(), {EMBEDDING: None})),
        ("eagle3", random_head(draft_vocab_size=256)),
        ("dflash", random_block("dflash", own=("embed_tokens", "lm_head"))),
    ],
    ids=["dspark", "dflash", "eagle3", "eagle3 with both layers", "dflash with both layers"],
)
def test_a_head_with_layers_of_its_own_that_starts_with_dummy_weights(tmp_path, method, draft):
    """As an RL framework starts a server, which then sends the real weights."""
    trainer = training.Trainer(tmp_path, draft)
    with training.serving(tmp_path, f"graph_{method}", OURS["options"], draft=draft, load_format="dummy") as server:
        for name in ("target", "draft"):
            trainer.send(server.llm, name)
        assert server.llm.reset_prefix_cache()
        run = run_workload(server.llm, WAVES)
    embedding = draft.tensors.get(EMBEDDING, TARGET.tensors[f"model.{EMBEDDING}"])
    assert_drafts_as(run, with_tensors(draft, {EMBEDDING: embedding}))
