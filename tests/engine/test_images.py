"""A multimodal wrapper with M-RoPE: Qwen3.5, with images given as embeddings."""

from types import SimpleNamespace

import pytest
import torch

from tests.engine import families, models
from tests.engine.harness import run_workload
from tests.engine.models import HIDDEN, VOCAB
from tests.engine.wiring import EMBEDDING, LM_HEAD, assert_served, strict_engine, with_tensors
from tests.support.heads import Checkpoint, random_head

pytestmark = pytest.mark.slow

START, IMAGE, VIDEO, END = range(VOCAB - 4, VOCAB)
TEXT_MODEL = families.qwen3_5().target
SETTINGS = {"enable_mm_embeds": True, "limit_mm_per_prompt": {"image": 0, "video": 0}}


@pytest.fixture
def target(tmp_path, monkeypatch):
    return models.save(taking_images(TEXT_MODEL, monkeypatch), tmp_path / "target")


def taking_images(text_model, monkeypatch):
    from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor
    from vllm.model_executor.models.qwen3_vl import Qwen3VLProcessingInfo as Info

    # The processor needs torchvision and a tokenizer, though embeddings use only these facts of it.
    processor = SimpleNamespace(image_token_id=IMAGE, image_processor=SimpleNamespace(merge_size=2))
    monkeypatch.setattr(Qwen3VLMultiModalProcessor, "requires_tokenizer", False)
    monkeypatch.setattr(Info, "get_hf_processor", lambda self, **kwargs: processor)
    monkeypatch.setattr(Info, "get_tokenizer", lambda self: None)
    monkeypatch.setattr(Info, "get_mm_max_tokens_per_item", lambda self, *args, **kwargs: {"image": 12, "video": 12})
    config = {
        "architectures": [text_model.config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text_model.config["model_type"].removesuffix("_text"),
        "text_config": text_model.config,
        "layer_types": text_model.config["layer_types"],  # so that vLLM sizes no blocks for linear attention
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN},
        "vision_start_token_id": START,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_end_token_id": END,
    }
    tensors = {name.replace("model.", "model.language_model."): x for name, x in text_model.tensors.items()}
    return Checkpoint(config, tensors)


def waves():
    """Text alone, then beside an image of 3 x 4 tokens, after which rotary positions lag behind token indices."""
    embeddings = torch.randn(12, HIDDEN, generator=torch.Generator().manual_seed(0))
    image = {"image_embeds": embeddings, "image_grid_thw": torch.tensor([[1, 6, 8]])}
    prompt = {"prompt_token_ids": [*range(9), START, IMAGE, END, *range(5)], "multi_modal_data": {"image": image}}
    return [[(list(range(20, 30)), 20)], [(prompt, 20), (list(range(40, 47)), 20)]]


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
