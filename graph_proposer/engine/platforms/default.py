"""A device that vLLM's own model runner and cache layout serve. The host platform is one, and the others extend it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group, is_v1_kv_transfer_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from graph_proposer.capture.opaque import Opaque
from graph_proposer.engine.platforms.cache_layouts import keeps_a_plain_cache
from graph_proposer.engine.ranks import peers_of, tensor_parallel_ranks
from graph_proposer.reasons import HandOver
from graph_proposer.round.attention.gather import gather_peak_bytes
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.devices import gathers, reader_for
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.settings import Settings


class GraphRules(NamedTuple):
    """What a platform demands of stock's draft in one set-up."""

    heeds_enforce_eager: bool = False  # on the draft alone. vLLM's own speculators ignore it
    needs_enforce_eager: bool = False
    needs_graphs: bool = False
    lacks_cudagraph_mode: bool = False  # vLLM always sets it to NONE there, which then says nothing of our graphs
    ties_data_parallel_ranks: bool = False  # through collectives that vLLM itself would not have in this draft


def needs_stocks_sampler(speculator: Any) -> bool:
    """Whether the verifier needs more than the drafts: the logits that they were drawn from, or their confidences."""
    return speculator.draft_logits is not None or bool(speculator.enable_adaptive_verification)


def is_unquantized(layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)  # torch's own layers have none
    return method is None or isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)


class VllmPlatform(Platform):
    """Adds the differences that only `engine/` sees, because they concern vLLM's own objects."""

    quantized_caches: Sequence[str] = ()  # the values of --kv-cache-dtype that the platform has a reader for

    def __init__(self, speculator: Any, settings: Settings) -> None:
        ranks = tensor_parallel_ranks()
        peers = peers_of(ranks, speculator, across_data_parallel=settings.drafts_in_lockstep)
        super().__init__(settings, ranks, peers)
        self.speculator = speculator

    def used_memory(self) -> int:
        if not self.device.is_accelerator:
            return int(psutil.Process().memory_info().rss)
        free, total = current_platform.mem_get_info()
        return int(total - free)

    # Who drafts.

    @staticmethod
    def stock_speculator(name: str) -> type:
        """Returns the class that runs on this platform in place of vLLM's class of that name."""
        stock: type = resolve_obj_by_qualname(name)
        return stock

    @staticmethod
    def reason_in_settings() -> HandOver | None:
        """Returns a reason for a hand-over beside those in `handover.py`, as the next method does."""
        return None

    @staticmethod
    def graph_rules(vllm_config: Any) -> GraphRules:
        return GraphRules()

    def reason_in_draft(self, layers: Sequence[Any], unsharded: Sequence[str]) -> HandOver | None:
        """`unsharded` has the paths of the draft's layers that every rank holds whole by design."""
        return None

    # The draft's layers and cache.

    def loading(self) -> AbstractContextManager[object]:
        """Is entered around the loading of the draft."""
        return nullcontext()

    def mend_draft(self, draft: Any) -> None:
        """Is called once the draft has loaded, to put right what this platform's kernels would get wrong in it."""
        return None

    def note_new_values(self, layer: Any) -> None:
        """Is called for any of the draft's modules whose weight may have been written in place."""
        return None

    def is_matrix(self, layer: Any) -> bool:
        """Whether a layer's weight is an ordinary matrix, which may be sliced. Any other layer is called whole."""
        return is_unquantized(layer)

    def has_rows(self, layer: Any) -> bool:
        """Whether rows can be copied out of a layer's weight. A platform may call such a layer whole all the same."""
        return self.is_matrix(layer)

    def whole(self, function: Callable[..., Tensor], trailing: tuple[int, ...], like: Tensor) -> Callable[..., Tensor]:
        """Returns `function` as a graph can hold it. Its result has two leading dimensions and then `trailing`."""
        return Opaque(function, trailing, like.dtype)

    def readers(self, attention: Any) -> Sequence[Reader]:
        """Returns the readers of one attention layer's cache, best first, or none if its layout is unknown."""
        # vLLM's logical order is [blocks, kv_heads, block_size, key | value], whatever strides the backend chose.
        cache, expected = attention.kv_cache, (attention.num_kv_heads, 2 * attention.head_size)
        if not keeps_a_plain_cache(attention) or cache.dim() != 4 or cache.shape[1::2] != expected:
            return []
        keys, values = cache.transpose(1, 2).chunk(2, -1)
        reader = reader_for(self.backend_of_kernels, keys, values)
        portable = reader.portable()
        return [reader] if portable is reader else [reader, portable]

    def peak_bytes(self, attentions: Sequence[Any]) -> int:
        """Returns the memory to set aside for a round, which is what it gathers."""
        if not gathers(self.backend_of_kernels):
            return 0
        kv_width = attentions[0].num_kv_heads * attentions[0].head_size
        return gather_peak_bytes(self.settings.max_num_reqs, self.speculator.max_model_len, kv_width)

    def when_graphs_are_released(self, release: Callable[[], None]) -> None:
        """For a platform that drops all graphs at times. It is called whenever stock has made its graph managers."""
        return None

    # Each step.

    def drafting(self) -> AbstractContextManager[object]:
        """Is entered around all of the draft's work."""
        return nullcontext()

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        """Returns [num_reqs]: the positions before this step's. They must be exact if a reader masks by them."""
        lengths: NDArray[np.int32] = input_batch.num_computed_tokens_np
        return lengths

    @contextmanager
    def connector_hooks(self, attentions: Sequence[Any], attn_metadata: dict[str, Any]) -> Iterator[None]:
        """Makes the calls to a KV connector that the platform's attention layer makes around its work."""
        connector = _active_connector()
        for attention in attentions if connector else ():
            connector.wait_for_layer_load(attention.layer_name)
        yield
        for attention in attentions if connector else ():
            with self.saving_layer():
                connector.save_kv_layer(attention.layer_name, attention.kv_cache, attn_metadata[attention.layer_name])

    def saving_layer(self) -> AbstractContextManager[object]:
        """Is entered around a connector's saving of one layer."""
        return nullcontext()


def _active_connector() -> Any:
    """Returns the KV connector, if there is one and it has work in this step."""
    if not (has_kv_transfer_group() and is_v1_kv_transfer_group()):
        return None
    connector = get_kv_transfer_group()
    return connector if connector.has_connector_metadata() else None
