"""A multimodal wrapper with M-RoPE, Qwen3.5, and requests that give it images as embeddings."""

from types import SimpleNamespace

import pytest
import torch

from tests.engine import families, models
from tests.engine.models import HIDDEN, VOCAB
from tests.support.heads import Checkpoint

START, IMAGE, VIDEO, END = range(VOCAB - 4, VOCAB)
TEXT_MODEL = families.qwen3_5().target
SETTINGS = {"enable_mm_embeds": True, "limit_mm_per_prompt": {"image": 0, "video": 0}}


@pytest.fixture
def target(tmp_path, monkeypatch):
    return models.save(taking_images(TEXT_MODEL, monkeypatch), tmp_path / "target")


def taking_images(text_model, monkeypatch):
    from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor, Qwen3VLProcessingInfo as Info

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
