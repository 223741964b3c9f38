"""A device that vLLM's own model runner and cache layout serve. The host platform is one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray
from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group, is_v1_kv_transfer_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from graph_proposer.round.attention.gather import gather_peak_bytes
from graph_proposer.round.attention.reader import Reader
from graph_proposer.capture.backend import Backend, create_backend, resolve_backend
from graph_proposer.capture.opaque import Opaque
from graph_proposer.round.devices import device_of, gathers, operators_for, reader_for
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.ranks import RankGroup
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.serving.buckets import setting_without_graphs
from graph_proposer.serving.options import Options
from graph_proposer.engine.draft.module import LoadedDraft
from graph_proposer.serving.platform import Platform
from graph_proposer.engine.platforms.cache_layouts import keeps_a_plain_cache

PORTABLE_KERNELS: dict[str, Callable[[], Operators]] = {"plain torch": Operators}


class DefaultPlatform(Platform):
    maps_cache_before_capture, needs_its_kernels = True, False

    def __init__(self, speculator: Any, options: Options, ranks: RankGroup) -> None:
        self.speculator, self.options, self.ranks = speculator, options, ranks
        self.backend = resolve_backend(options.backend, current_platform.device_type)
        self.device = device_of(current_platform.device_type)
        self.stock_has_graphs = self.device.is_accelerator
        # Both audit real rounds, which may retire every graph of ours.
        self.stock_stands_by = self.stock_has_graphs and (bool(options.audit) or not self.maps_cache_before_capture)

    @staticmethod
    def stock_speculator(name: str) -> type:
        stock: type = resolve_obj_by_qualname(name)
        return stock

    def reason_in_settings(self) -> str | None:
        return None

    def reason_in_draft(self, draft: LoadedDraft) -> str | None:
        return None

    def is_matrix(self, layer: Any) -> bool:
        if current_platform.is_cpu():  # vLLM's own CPU build packs each weight, and discards the matrix
            return False
        method = getattr(layer, "quant_method", None)  # torch's own layers have none
        return method is None or isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)

    def whole(self, function: Callable[..., Tensor], trailing: tuple[int, ...], like: Tensor) -> Callable[..., Tensor]:
        return Opaque(function, trailing, like.dtype)

    def kernels(self) -> dict[str, Callable[[], Operators]]:
        own = partial(operators_for, self._kernels_of, self.options.quantization)
        return PORTABLE_KERNELS if type(own()) is Operators else {"the device's kernels": own} | PORTABLE_KERNELS

    def readers(self, attention: Any) -> Sequence[Reader]:
        # vLLM's logical order is [blocks, kv_heads, block_size, key | value], whatever strides the backend chose.
        cache, expected = attention.kv_cache, (attention.num_kv_heads, 2 * attention.head_size)
        if not keeps_a_plain_cache(attention) or cache.dim() != 4 or cache.shape[1::2] != expected:
            return []
        return with_portable(reader_for(self._kernels_of, *cache.transpose(1, 2).chunk(2, -1)))

    def peak_bytes(self, draft: LoadedDraft) -> int:
        if not gathers(self._kernels_of) and not any(attention.sliding_window for attention in draft.attentions):
            return 0
        kv_width = draft.attentions[0].num_kv_heads * draft.attentions[0].head_size
        return gather_peak_bytes(self.speculator.max_num_reqs, self.speculator.max_model_len, kv_width)

    def prepare_backends(self, *, calls_layers_whole: bool) -> StepDown | None:
        return None

    def backends(self) -> Sequence[str]:
        return [self.backend]

    def bucket_obstacle(self, num_reqs: int) -> str | None:
        return None

    def when_graphs_are_released(self, release: Callable[[], None]) -> None:
        return None

    def create_backend(self, name: str) -> Backend:
        return create_backend(name)

    def capturing(self, backend: str) -> AbstractContextManager[object]:
        return nullcontext()

    def used_memory(self) -> int:
        if not self.device.is_accelerator:
            return int(psutil.Process().memory_info().rss)
        free, total = current_platform.mem_get_info()
        return int(total - free)

    def drafting(self) -> AbstractContextManager[object]:
        return nullcontext()

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = input_batch.num_computed_tokens_np
        return lengths

    @contextmanager
    def connector_hooks(self, attentions: Sequence[Any], attn_metadata: dict[str, Any]) -> Iterator[None]:
        connector = _active_connector()
        for attention in attentions if connector else ():
            connector.wait_for_layer_load(attention.layer_name)
        yield
        for attention in attentions if connector else ():
            with self.saving_layer():
                connector.save_kv_layer(attention.layer_name, attention.kv_cache, attn_metadata[attention.layer_name])

    def saving_layer(self) -> AbstractContextManager[object]:
        return nullcontext()

    @property
    def _kernels_of(self) -> str:
        """The backend whose kernels to use. On a CPU with neither graphs nor int8, plain torch spares a compiler."""
        is_eager = setting_without_graphs(self.speculator.vllm_config, self.backend) and not self.options.quantization
        return "eager" if is_eager and not self.device.is_accelerator else self.backend


def with_portable(reader: Reader) -> list[Reader]:
    portable = reader.portable()
    return [reader] if portable is reader else [reader, portable]


def _active_connector() -> Any:
    """The KV connector, if there is one and it has work in this step."""
    if not (has_kv_transfer_group() and is_v1_kv_transfer_group()):
        return None
    connector = get_kv_transfer_group()
    return connector if connector.has_connector_metadata() else None
