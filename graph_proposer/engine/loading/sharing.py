"""What a head borrows from its target. vLLM's loader decides, but it finds the target's layers by name alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head

from graph_proposer.engine.patches import Patch

logger = init_logger("vllm.graph_proposer")


def load_beside(target: Any, load: Callable[[nn.Module], Any], vllm_config: Any) -> Any:
    """`load` is the stock loader, given a target."""
    spec = vllm_config.speculative_config
    names = {layer: name for name, layer in target.named_modules()}
    vocab_size = vllm_config.model_config.get_vocab_size()
    is_dummy = get_draft_load_config(vllm_config).load_format == "dummy"
    with Patch.DUMMY_LOADER.wrapping(partial(_keep_own_layers, _own_layers(spec, vocab_size))):
        draft = load(_under_usual_names(target, vocab_size))
    embedding, lm_head = getattr(draft.model, "embed_tokens", None), getattr(draft, "lm_head", None)
    is_copy = spec.draft_lm_head_quantization is not None
    if lm_head not in names and not (is_copy or is_dummy or getattr(draft, "has_own_lm_head", True)):
        raise ValueError(  # stock would draft with a matrix that nothing was loaded into
            f"The head has no lm_head, and no layer of {type(target).__name__} is clearly the one to borrow. "
            "Export the head again with its own lm_head.weight."
        )
    origins = [f"the target's {names[layer]}" if layer in names else "its own" for layer in (embedding, lm_head)]
    output = "a quantized copy of the target's" if is_copy else origins[1]
    logger.info("The loaded draft's embed_tokens is %s, and its lm_head is %s.", origins[0], output)
    return draft


def _own_layers(spec: Any, vocab_size: int) -> set[str]:
    """Returns the layers that a head with dummy weights must keep, for a later update to fill."""
    layers = set(Patch.DRAFT_OWN_LAYERS.get(spec.draft_model_config))
    config = spec.draft_model_config.hf_text_config
    if getattr(config, "draft_vocab_size", None) not in (None, vocab_size, config.vocab_size):
        layers.add("lm_head")  # a reduced vocabulary needs its own, even if the files could not be read
    if spec.draft_lm_head_quantization is not None:  # this asks for a copy of the target's
        layers.discard("lm_head")
    return layers


def _keep_own_layers(names: set[str], load_weights: Callable[..., None], loader: Any, draft: Any, config: Any) -> None:
    """vLLM keeps a layer that the head declares as its own, if its values differ from the target's."""
    load_weights(loader, draft, config)
    for name in names:
        if layer := getattr(draft, name, None) or getattr(draft.model, name, None):
            setattr(draft, f"has_own_{name}", True)
            for parameter in layer.parameters():
                parameter.data.fill_(1)  # dummy values are far smaller, and equal in all layers of one shape


def _under_usual_names(target: Any, vocab_size: int) -> Any:
    """Returns the target, or a stand-in that holds its two layers where the loader looks."""
    language = target.get_language_model() if hasattr(target, "get_language_model") else target
    decoder = getattr(language, "model", None)
    embedding = getattr(decoder, "embed_tokens", None) or getattr(decoder, "embedding", None)
    lm_head = get_target_lm_head(target, language)
    if embedding is not None and lm_head is not None:
        return target

    tables = [x for x in language.modules() if isinstance(x, VocabParallelEmbedding) and x.org_vocab_size >= vocab_size]
    inputs = [layer for layer in tables if not isinstance(layer, ParallelLMHead)]
    # A model with no output layer takes its logits from the embedding.
    outputs = [layer for layer in tables if isinstance(layer, ParallelLMHead)] or inputs
    stand_in: Any = nn.Module()
    stand_in.model = nn.Module()
    stand_in.model.embed_tokens = embedding or _only(inputs)
    stand_in.lm_head = lm_head or _only(outputs)
    stand_in.model.topk_indices_buffer = getattr(decoder, "topk_indices_buffer", None)  # the loader shares this too
    return stand_in


def _only(layers: list[Any]) -> Any:
    return layers[0] if len(layers) == 1 else None
