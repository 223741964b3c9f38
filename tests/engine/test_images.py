"""A multimodal wrapper with M-RoPE: Qwen3.5, with images given as embeddings."""

import pytest

from tests.engine import models
from tests.engine.harness import run_workload
from tests.engine.images import IMAGE, SETTINGS, TEXT_MODEL, target as target, waves
from tests.engine.models import VOCAB
from tests.engine.wiring import EMBEDDING, LM_HEAD, assert_served, strict_engine, with_tensors
from tests.support.heads import random_head

pytestmark = pytest.mark.slow


def test_a_step_with_an_image_goes_to_stock_if_the_draft_embeds_images(target):
    with strict_engine(target, None, "graph_mtp", **SETTINGS) as llm:
        ours = assert_served(run_workload(llm, waves()))
        (fallbacks,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.proposer.counts.of("fallbacks"))
    with strict_engine(target, None, "mtp", **SETTINGS) as llm:
        stock = run_workload(llm, waves())
    assert fallbacks["multimodal"] == 1 and ours.report["stock_graphs"] == stock.report["stock_graphs"] > 0
    assert ours.drafts() == stock.drafts()


def test_an_eagle_head_borrows_from_the_language_model_and_reads_images_as_their_tokens(target, tmp_path):
    head = random_head(draft_vocab_size=VOCAB, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    with strict_engine(target, models.save(models.without_shared(head), tmp_path), **SETTINGS) as llm:
        run = assert_served(run_workload(llm, waves()))
    assert "multimodal" not in run.report["fallbacks"]
    assert any(text.count(IMAGE) >= 12 for text in run.texts.values())
    shared = {EMBEDDING: TEXT_MODEL.tensors[f"model.{EMBEDDING}"], LM_HEAD: TEXT_MODEL.tensors[LM_HEAD]}
    run.assert_matches_reference(with_tensors(head, shared))
