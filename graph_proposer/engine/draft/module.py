"""A loaded draft that one of our families knows, as the DraftModule that `serving/` asks for."""

from itertools import chain
from typing import Any

from graph_proposer.engine.cache import VllmCache, open_cache
from graph_proposer.engine.draft.layers import is_transformers_wrapper
from graph_proposer.engine.draft.reference import VllmReference
from graph_proposer.engine.draft.sampling import ProbabilisticSampler
from graph_proposer.engine.draft.shortlist import Shortlist
from graph_proposer.engine.draft.stock_sampler import StockSampler
from graph_proposer.engine.draft.view import VllmView
from graph_proposer.engine.platforms.default import VllmPlatform, needs_stocks_sampler
from graph_proposer.families import architecture_named
from graph_proposer.families.family import Architecture
from graph_proposer.reasons import HandOver
from graph_proposer.round.derived import Derived
from graph_proposer.round.weights import HeadWeights
from graph_proposer.serving.stock import DraftModule


def architecture_of(model: Any) -> Architecture[HeadWeights] | None:
    return architecture_named(type(model.model if is_transformers_wrapper(model) else model).__name__)


class VllmModule(DraftModule):
    def __init__(
        self,
        speculator: Any,
        platform: VllmPlatform,
        architecture: Architecture[HeadWeights],
        shortlist: Shortlist | None,
    ) -> None:
        self._speculator = speculator
        self._platform = platform
        self._shortlist = shortlist
        self.architecture = architecture
        self.is_quantized = bool(speculator.draft_model_config.quantization)
        self.model = speculator.model
        self.layers = self.view(Derived()).layers
        self.attentions = [layer.self_attn.attn for layer in self.layers]

    def view(self, derived: Derived) -> VllmView:
        return VllmView(self._speculator, self._platform, self.architecture, self._shortlist, derived)

    def reference(self) -> VllmReference:
        view = self.view(Derived())
        vllm_config = self._speculator.vllm_config
        return VllmReference(self.model, self.layers, vllm_config, lambda x: self.architecture.logits(view, x))

    def sampler(self) -> StockSampler | None:
        if not needs_stocks_sampler(self._speculator):
            return None
        sampler_class = StockSampler if self._speculator.draft_logits is None else ProbabilisticSampler
        return sampler_class(self._speculator, self._platform, self.reference().logits)

    def open_cache(self) -> VllmCache | HandOver:
        return open_cache(self._speculator, self._platform, self.attentions)

    def peak_bytes(self) -> int:
        return self._platform.peak_bytes(self.attentions)

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in chain(self.model.parameters(), self.model.buffers())]
