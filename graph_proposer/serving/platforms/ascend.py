"""Ascend NPUs, inside vllm-ascend: its speculators, its cache layout, and Ascend's readers, operators and graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_ascend.ascend_forward_context import mrv2_draft_routing_context
from vllm_ascend.attention.utils import notify_kv_cache_written
from vllm_ascend.device.device_config import is_310p
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.attention_fence import attention_transfer_window
from vllm_ascend.ops.vocab_parallel_embedding import VocabParallelMode
from vllm_ascend.utils import is_deepseek_v41, is_internal_npu_format
from vllm_ascend.worker.v2.spec_decode import _UPSTREAM_TO_ASCEND_SPECULATOR

from graph_proposer.attention.ascend import AscendGatherReader, AscendReader, as_pages, fused_attention_obstacle
from graph_proposer.attention.reader import Reader
from graph_proposer.capture.acl import AclBackend
from graph_proposer.capture.backend import Backend
from graph_proposer.capture.torchair_backend import TorchairBackend
from graph_proposer.draft.ascend import AscendInt8Operators, AscendOperators
from graph_proposer.draft.head import Head
from graph_proposer.draft.operators import Operators
from graph_proposer.draft.weights import HeadWeights
from graph_proposer.ranks import RankGroup
from graph_proposer.selfcheck.ladder import StepDown
from graph_proposer.serving.frontend.options import Options
from graph_proposer.serving.models.family import LoadedDraft
from graph_proposer.serving.platforms.default import PORTABLE_KERNELS, DefaultPlatform, with_portable

logger = init_logger("vllm.graph_proposer")

MAX_K = 15  # vllm-ascend's attention verifies at most 16 tokens a request
_FA3 = "vllm_ascend.attention.flash_attention_v3"


def _is_fine_grained(layer: Any) -> bool:
    """Such a layer exchanges rows with other data-parallel ranks, and an idle one runs no round of ours."""
    if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
        return getattr(layer, "custom_op", None) is not None
    return getattr(layer, "parallel_mode", None) is VocabParallelMode.FINE_GRAINED


def _loads_by_layer(transfer: Any) -> bool:
    """Such a connector counts on one layer being saved before the next is awaited. A round has all open at once."""
    connector = transfer and KVConnectorFactory.get_connector_class(transfer)
    return bool(connector and connector.requires_piecewise_for_cudagraph(transfer.kv_connector_extra_config))


class AscendPlatform(DefaultPlatform):
    def __init__(self, speculator: Any, options: Options, ranks: RankGroup) -> None:
        if (k := speculator.num_speculative_steps) > MAX_K:
            raise ValueError(f"num_speculative_tokens is {k}, and the limit on Ascend is {MAX_K}.")
        super().__init__(speculator, options, ranks)
        self._backends = list(dict.fromkeys([self.backend, "acl"]))

    @staticmethod
    def stock_speculator(name: str) -> type:
        """vllm-ascend looks in this table for vLLM's own methods only."""
        if name not in _UPSTREAM_TO_ASCEND_SPECULATOR:
            raise NotImplementedError(f"vllm-ascend has no speculator in place of {name}, which this draft needs.")
        return DefaultPlatform.stock_speculator(_UPSTREAM_TO_ASCEND_SPECULATOR[name])

    def reason_in_settings(self) -> str | None:
        return "the Ascend 310P" if is_310p() else None

    def reason_in_draft(self, draft: LoadedDraft) -> str | None:
        modules = list(draft.model.modules())
        rows = {
            "norms with a bias": any(getattr(module, "bias_loaded", False) for module in modules),
            "fine-grained tensor parallelism": any(map(_is_fine_grained, modules)),
            "a vocabulary that is not split by tensor parallelism": any(
                layer.tp_size != self.ranks.size for layer in modules if isinstance(layer, VocabParallelEmbedding)
            ),
            # Called whole, they would leave the sum across ranks to a decoder layer that we do not call.
            "quantized or NZ-format layers under FlashComm": any(
                not (projection.reduce_results or self.is_matrix(projection))
                for projection in (layer.self_attn.o_proj for layer in draft.layers)
            ),
            "a draft of several layers with a KV connector that loads by layer": (
                len(draft.layers) > 1 and _loads_by_layer(self.speculator.vllm_config.kv_transfer_config)
            ),
        }
        return next((reason for reason, matches in rows.items() if matches), None)

    def is_matrix(self, layer: Any) -> bool:
        """A weight in the NZ format looks like any other, but a slice of it is not a slice of the matrix."""
        return super().is_matrix(layer) and not is_internal_npu_format(layer.weight)

    def whole(self, function: Callable[..., Tensor], trailing: tuple[int, ...], like: Tensor) -> Callable[..., Tensor]:
        """Stream capture records whatever runs, and Ascend's compilers take no opaque call."""
        return function

    def kernels(self) -> dict[str, Callable[[], Operators]]:
        own: Callable[[], Operators] = AscendInt8Operators if self.options.quantization else AscendOperators
        return {"torch_npu's operators": own} | PORTABLE_KERNELS

    def readers(self, attention: Any) -> Sequence[Reader]:
        cache = attention.kv_cache
        if isinstance(cache, Tensor) or len(cache) != 2 or getattr(attention.impl, "use_bnsd_kv_cache", False):
            return []
        keys, values = cache
        if keys.shape[2:] != (attention.num_kv_heads, attention.head_size) or not (pages := as_pages(keys, values)):
            return []
        longest = self.speculator.max_model_len
        obstacle = self._inexact_lengths() or fused_attention_obstacle(pages, attention.num_heads, longest)
        if obstacle is None:
            return with_portable(AscendReader(keys, values))
        logger.info("graph-proposer gathers the draft's context, since fused attention cannot take %s.", obstacle)
        return [AscendGatherReader(keys, values)]

    def prepare_backends(self, draft: LoadedDraft, head: Head[HeadWeights]) -> StepDown | None:
        if self._backends[0] != "torchair":
            return None
        if obstacle := self.torchair_obstacle(draft, head):
            self._backends = ["acl"]
            return StepDown("unsupported_draft", "acl", obstacle)
        self.create_backend("torchair")  # now, because it cannot set itself up once npugraph_ex has compiled the target
        return None

    def backends(self) -> Sequence[str]:
        return self._backends

    def create_backend(self, name: str) -> Backend:
        return self._torchair if name == "torchair" else AclBackend(self.speculator.update_stream, self.ranks.any)

    def drafting(self) -> AbstractContextManager[object]:
        """Without it, experts take the route that suits the target's quantization. A stand-alone draft has none."""
        config = getattr(self.speculator, "draft_vllm_config", None)
        return nullcontext() if config is None else mrv2_draft_routing_context(config)

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = input_batch.seq_lens_np[: input_batch.num_reqs] - input_batch.num_scheduled_tokens
        return lengths

    @contextmanager
    def saving_layer(self) -> Iterator[None]:
        """In the order of vllm-ascend's attention. A pool may start to save on entry, so this too follows the write."""
        notify_kv_cache_written()
        with attention_transfer_window():
            yield

    def torchair_obstacle(self, draft: LoadedDraft, head: Head[HeadWeights]) -> str | None:
        layers = (each for each in draft.model.modules() if isinstance(each, LinearBase | VocabParallelEmbedding))
        if not all(map(self.is_matrix, layers)):
            return "the draft has quantized or NZ-format layers, which only stream capture can call whole"
        if head.weights.calls_layers_whole or head.sampler:
            return (
                "the round has experts, a sampler or another of vLLM's layers, which only stream capture can call whole"
            )
        if self.options.torchair_mode == "ge" and self.ranks.size > 1:
            return "the draft is sharded across ranks, and GE cannot convert vLLM's all-reduce"
        return None

    @cached_property
    def _torchair(self) -> Backend:
        return TorchairBackend(self.options.torchair_mode, Path(envs.VLLM_CACHE_ROOT, "graph_proposer"))

    def _inexact_lengths(self) -> str | None:
        """Mirrors the runner's _can_skip_spec_cpu_length_sync, under which the host does not learn of rejections."""
        speculator = self.speculator
        model_can_skip = getattr(speculator.model_state, "can_skip_spec_cpu_length_sync", bool)
        if (
            any(group.backend.full_cls_name()[0] == _FA3 for groups in speculator.attn_groups for group in groups)
            or model_can_skip()
            or is_deepseek_v41(speculator.vllm_config.model_config.hf_config)
        ):
            return "host lengths that are only upper bounds"
        return None
