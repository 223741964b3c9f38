"""The speculators that vllm-ascend builds: its own classes, with Ascend's readers, operators and graphs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm_ascend.ascend_forward_context import mrv2_draft_routing_context
from vllm_ascend.attention.utils import notify_kv_cache_written
from vllm_ascend.device.device_config import is_310p
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.attention_fence import attention_transfer_window
from vllm_ascend.ops.vocab_parallel_embedding import VocabParallelMode
from vllm_ascend.utils import is_deepseek_v41, is_internal_npu_format
from vllm_ascend.worker.v2.spec_decode.eagle.speculator import AscendEagleSpeculator
from vllm_ascend.worker.v2.spec_decode.mtp.speculator import AscendMTPSpeculator
from vllm_ascend.worker.v2.spec_decode.standalone_ar.speculator import AscendStandaloneARSpeculator

from graph_proposer.attention.ascend import AscendGatherReader, AscendReader, as_pages, fused_attention_obstacle
from graph_proposer.attention.reader import Reader
from graph_proposer.capture.acl import AclBackend
from graph_proposer.capture.backend import Backend
from graph_proposer.capture.torchair_backend import TorchairBackend
from graph_proposer.draft.ascend import AscendInt8Operators, AscendOperators
from graph_proposer.draft.operators import Operators
from graph_proposer.serving.borrow import is_unquantized, on_any_rank
from graph_proposer.serving.speculator import GraphEagle3Speculator, GraphSpeculator, logger
from graph_proposer.serving.step import Step, active_connector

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


# Beside the portable table.
ASCEND_HANDOVERS: dict[str, Callable[[Any], object]] = {
    "the Ascend 310P": lambda s: is_310p(),
    "norms with a bias": lambda s: any(getattr(module, "bias_loaded", False) for module in s.model.modules()),
    "fine-grained tensor parallelism": lambda s: any(map(_is_fine_grained, s.model.modules())),
    "a vocabulary that is not split by tensor parallelism": lambda s: any(
        layer.tp_size != get_tp_group().world_size
        for layer in s.model.modules()
        if isinstance(layer, VocabParallelEmbedding)
    ),
    # Called whole, they would leave the sum across ranks to a decoder layer that we do not call.
    "quantized or NZ-format layers under FlashComm": lambda s: any(
        not (projection.reduce_results or s.is_plain(projection))
        for projection in (layer.self_attn.o_proj for layer in s.layers)
    ),
    "a draft of several layers with a KV connector that loads by layer": lambda s: (
        len(s.layers) > 1 and _loads_by_layer(s.vllm_config.kv_transfer_config)
    ),
}


class AscendGraphSpeculator(GraphSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        if (k := vllm_config.speculative_config.num_speculative_tokens) > MAX_K:
            raise ValueError(f"num_speculative_tokens is {k}, and the limit on Ascend is {MAX_K}.")
        super().__init__(vllm_config, device)

    def capture(self) -> None:
        with self._routing_as_draft():
            super().capture()

    def propose(self, *args: Any, **kwargs: Any) -> Any:
        with self._routing_as_draft():
            return super().propose(*args, **kwargs)

    def handover_reason(self) -> str | None:
        own = (reason for reason, matches in ASCEND_HANDOVERS.items() if matches(self))
        return super().handover_reason() or next(own, None)

    def is_plain(self, layer: Any) -> bool:
        """A weight in the NZ format looks like any other, but a slice of it is not a slice of the matrix."""
        return is_unquantized(layer) and not is_internal_npu_format(layer.weight)

    def create_operators(self) -> Operators:
        return AscendInt8Operators() if self.options.quantization == "int8" else AscendOperators()

    def create_reader(self, attention: Any) -> Reader | None:
        cache = attention.kv_cache
        if isinstance(cache, Tensor) or len(cache) != 2 or getattr(attention.impl, "use_bnsd_kv_cache", False):
            return None
        keys, values = cache
        if keys.shape[2:] != (attention.num_kv_heads, attention.head_size) or not (pages := as_pages(keys, values)):
            return None
        obstacle = self._inexact_lengths() or fused_attention_obstacle(pages, attention.num_heads, self.max_model_len)
        if obstacle is None:
            return AscendReader(keys, values)
        logger.info("graph-proposer gathers the draft's context, since fused attention cannot take %s.", obstacle)
        return AscendGatherReader(keys, values)

    def prepare_backends(self) -> None:
        if self.first_backend != "torchair":
            return
        if obstacle := self._torchair_obstacle():
            self.step_down(obstacle, "acl")
            self.backend_name = self.first_backend = "acl"
        else:  # now, because torchair cannot set itself up once npugraph_ex has compiled the target
            self._torchair = TorchairBackend(self.options.torchair_mode, Path(envs.VLLM_CACHE_ROOT, "graph_proposer"))

    def backends(self) -> list[str]:
        return list(dict.fromkeys([self.first_backend, "acl"]))

    def create_backend(self, name: str | None = None) -> Backend:
        return (
            self._torchair if (name or self.backend_name) == "torchair" else AclBackend(self.update_stream, on_any_rank)
        )

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        lengths: NDArray[np.int32] = input_batch.seq_lens_np[: input_batch.num_reqs] - input_batch.num_scheduled_tokens
        return lengths

    @contextmanager
    def connector_hooks(self, step: Step) -> Iterator[None]:
        """In the order of vllm-ascend's attention. Its connectors count layers, so each layer's calls stay together."""
        connector = active_connector()
        attentions = self.attentions if connector else ()
        for attention in attentions:
            connector.wait_for_layer_load(attention.layer_name)
        yield
        for attention in attentions:
            name = attention.layer_name
            notify_kv_cache_written()
            with attention_transfer_window():  # a pool may start to save on entry, so this too follows the write
                connector.save_kv_layer(name, attention.kv_cache, step.attn_metadata[name])

    def _routing_as_draft(self) -> AbstractContextManager[object]:
        """Without it, experts take the route that suits the target's quantization. A stand-alone draft has none."""
        config = getattr(self, "draft_vllm_config", None)
        return nullcontext() if config is None else mrv2_draft_routing_context(config)

    def _inexact_lengths(self) -> str | None:
        """Mirrors the runner's _can_skip_spec_cpu_length_sync, under which the host does not learn of rejections."""
        model_can_skip = getattr(self.model_state, "can_skip_spec_cpu_length_sync", bool)
        if (
            any(group.backend.full_cls_name()[0] == _FA3 for groups in self.attn_groups for group in groups)
            or model_can_skip()
            or is_deepseek_v41(self.vllm_config.model_config.hf_config)
        ):
            return "host lengths that are only upper bounds"
        return None

    def _torchair_obstacle(self) -> str | None:
        layers = (module for module in self.model.modules() if isinstance(module, LinearBase | VocabParallelEmbedding))
        if not all(map(self.is_plain, layers)):
            return "the draft has quantized or NZ-format layers, which only stream capture can call whole"
        if not self.head.weights.is_plain or self.head.sampler:
            return (
                "the round has experts, a sampler or another of vLLM's layers, which only stream capture can call whole"
            )
        if self.options.torchair_mode == "ge" and get_tp_group().world_size > 1:
            return "the draft is sharded across ranks, and GE cannot convert vLLM's all-reduce"
        return None


class AscendGraphEagle3Speculator(AscendGraphSpeculator, GraphEagle3Speculator, AscendEagleSpeculator):
    pass


class AscendGraphMtpSpeculator(AscendGraphSpeculator, AscendMTPSpeculator):
    pass


class AscendGraphDraftModelSpeculator(AscendGraphSpeculator, AscendStandaloneARSpeculator):
    pass
