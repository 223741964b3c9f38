"""vLLM's draft module on a whole text, with plain attention and nothing from our round."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import torch

from graph_proposer.engine.draft.context import forward_context
from graph_proposer.engine.draft.reference import VllmReference
from tests.support.swap import swapped


class WholeText(VllmReference):
    def __init__(self, model, attentions, vllm_config):
        layers = [SimpleNamespace(self_attn=SimpleNamespace(attn=attention)) for attention in attentions]
        super().__init__(model, layers, vllm_config, model.compute_logits)
        self.model, self.attentions, self.vllm_config = model, attentions, vllm_config

    def __call__(self, tokens, hidden, last_position):
        """The last position's `state`, and the `hidden` that it feeds back."""

        def attend(layer, *qkv, **_):
            by_head = (x.reshape(len(tokens), -1, self.attentions[layer].head_size) for x in qkv)
            return self.attend(layer, *by_head).flatten(1)

        positions = torch.arange(len(tokens), device=tokens.device).clamp(max=last_position)
        inputs = {"input_ids": tokens.int(), "positions": positions}
        with ExitStack() as stack, forward_context(self.vllm_config, len(tokens)):
            for layer, attention in enumerate(self.attentions):
                stack.enter_context(swapped(attention, "forward", partial(attend, layer)))
            result = self.model(**inputs, **{} if hidden is None else {"hidden_states": hidden.clone()})
        states, hiddens = result if isinstance(result, tuple) else (result, result)
        return SimpleNamespace(state=states[-1], hidden=hiddens[-1])
