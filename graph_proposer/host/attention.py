"""Paged attention for vLLM's own layers. A layer's cache is [blocks, kv_heads, block_size, key | value]."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.v1.attention import backend
from vllm.v1.kv_cache_interface import KVCacheLayout


class SdpaBackend(backend.AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: SdpaImpl)
    get_builder_cls = staticmethod(lambda: SdpaBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [backend.MultipleOf(16)])
    supports_non_causal = staticmethod(lambda: True)  # a block draft's rows see each other
    supported_kv_cache_layouts = staticmethod(lambda: (KVCacheLayout.LBHNC,))


class SdpaBuilder(backend.AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """UNIFORM_BATCH lets vLLM use FULL_DECODE_ONLY. Adaptive verification needs graphs of any query lengths."""
        spec = vllm_config.speculative_config
        is_adaptive = spec is not None and spec.enable_adaptive_verification
        return backend.AttentionCGSupport.ALWAYS if is_adaptive else backend.AttentionCGSupport.UNIFORM_BATCH

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        return common_attn_metadata


class SdpaImpl(backend.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if alibi_slopes is not None or logits_soft_cap or kv_cache_dtype != "auto":
            raise NotImplementedError("The host platform has no ALiBi, soft cap or quantized KV cache.")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self._window = sliding_window

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        block_size = kv_cache.shape[2]
        written = (slots >= 0).nonzero()[:, 0]  # a padded token has slot -1
        slots = slots[written]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[written]

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [num_tokens, heads, dim], as is `output`
        key: Tensor,  # [num_tokens, kv_heads, dim], as is `value`
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        output.zero_()
        if attn_metadata is None:  # a profiling run
            return output
        self.do_kv_cache_update(layer, key, value, kv_cache, attn_metadata.slot_mapping)

        queries = pairwise(attn_metadata.query_start_loc.tolist())
        lengths = attn_metadata.seq_lens.tolist()
        for (start, end), length, table in zip(queries, lengths, attn_metadata.block_table_tensor, strict=False):
            if length and end > start:  # a padded request has neither context nor query
                output[start:end] = self._attend(query[start:end], kv_cache, table, length, causal=attn_metadata.causal)
        return output

    def _attend(self, query: Tensor, kv_cache: Tensor, table: Tensor, length: int, *, causal: bool) -> Tensor:
        """Returns one request's attention. `query` [num_tokens, heads, dim] is the end of its `length` positions."""
        window = self._window or length
        first_query = length - len(query)
        first_key = max(0, first_query - window + 1)  # blocks behind the window have been freed, and may hold anything
        pages = kv_cache.index_select(0, table[: cdiv(length, kv_cache.shape[2])])
        keys, values = pages.transpose(0, 1).flatten(1, 2)[None, :, first_key:length].chunk(2, -1)
        distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
        visible = distance.abs() < window
        if causal:
            visible &= distance >= 0
        attended = F.scaled_dot_product_attention(
            query[None].transpose(1, 2), keys, values, visible, scale=self.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1)
