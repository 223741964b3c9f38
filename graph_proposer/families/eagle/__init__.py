"""First-generation EAGLE heads."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.models.llama_eagle import LlamaModel

from graph_proposer.families.eagle.maths import Eagle, EagleWeights
from graph_proposer.engine.draft.module import Family, LoadedDraft, common_fields
from graph_proposer.engine.draft.view import Lender
from graph_proposer.swap import swapped


def _borrow(draft: LoadedDraft, lend: Lender) -> EagleWeights:
    model = draft.model
    common = common_fields(draft, lend, model.lm_head)
    return EagleWeights(**common, fc=lend.linear(model.model.fc), norm=None, states_width=model.config.hidden_size)


EAGLE = Family(Eagle, _borrow)


def keeping_fc_bias() -> AbstractContextManager[None]:
    """Some heads were trained with a bias on `fc`. vLLM builds the layer without one, and drops the tensor in silence.

    Only the stream of weights tells whether there is one, whatever the format or the storage, and vLLM has no hook
    between building a module and loading it. Once the parameter exists, later loads find it by themselves.
    """
    load_weights = LlamaModel.load_weights

    def load_with_bias(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if name == "fc.bias":
                    like = model.layers[0].post_attention_layernorm.weight
                    model.fc.bias = nn.Parameter(like.new_empty(like.shape).copy_(tensor), requires_grad=False)
                    record_metadata_for_reloading(model.fc)  # or a layerwise update would rebuild it without
                else:
                    yield name, tensor

        return load_weights(model, others())

    return swapped(LlamaModel, "load_weights", load_with_bias)
