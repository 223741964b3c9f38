"""Some EAGLE heads were trained with a bias on `fc`. vLLM builds the layer without one, and drops it in silence."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from graph_proposer.engine.patches import Patch


def keeping_fc_bias() -> AbstractContextManager[None]:
    """Only the stream of weights tells whether there is a bias, whatever the format or the storage.

    vLLM has no hook between building a module and loading it. Once the parameter exists, later loads find it.
    """
    return Patch.EAGLE_LOADER.wrapping(_load_with_bias)


def _load_with_bias(load_weights: Callable[..., Any], model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    def others() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name == "fc.bias":
                like = model.layers[0].post_attention_layernorm.weight
                model.fc.bias = nn.Parameter(like.new_empty(like.shape).copy_(tensor), requires_grad=False)
                record_metadata_for_reloading(model.fc)  # or a layerwise update would rebuild the layer without it
            else:
                yield name, tensor

    return load_weights(model, others())
