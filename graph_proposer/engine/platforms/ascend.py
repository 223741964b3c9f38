"""Ascend NPUs, inside vllm-ascend: its speculators, its cache layout, and Ascend's readers, operators and graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.triton_utils import HAS_TRITON
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import (
    MoECommType,
    get_mrv2_draft_routing_config,
    mrv2_draft_routing_context,
    select_draft_moe_comm_routes,
)
from vllm_ascend.attention.utils import notify_kv_cache_written
from vllm_ascend.device.device_config import is_310p
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.attention_fence import attention_transfer_window
from vllm_ascend.ops.triton.triton_utils import get_vectorcore_num
from vllm_ascend.ops.vocab_parallel_embedding import VocabParallelMode
from vllm_ascend.utils import is_drafter_moe_model, is_internal_npu_format

from graph_proposer.capture.acl import AclBackend
from graph_proposer.capture.acl_workspace import Workspace
from graph_proposer.capture.backend import Backend
from graph_proposer.capture.torchair_backend import TorchairBackend
from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.ascend_readers import BLOCK_SIZE, Readers
from graph_proposer.engine.platforms.default import GraphRules, VllmPlatform, needs_stocks_sampler
from graph_proposer.engine.stock_graphs import graph_managers
from graph_proposer.errors import describe
from graph_proposer.reasons import Failure, HandOver, first_match
from graph_proposer.round.attention.gather import gather_peak_bytes
from graph_proposer.round.attention.reader import Reader
from graph_proposer.round.operators.ascend import AscendInt8Operators, AscendOperators
from graph_proposer.round.operators.portable import Operators
from graph_proposer.selfcheck.fallback_order import StepDown
from graph_proposer.serving.platform import PORTABLE_KERNELS
from graph_proposer.serving.settings import Settings

MAX_K = 15  # vllm-ascend's attention verifies at most 16 tokens a request


def _is_fine_grained(layer: Any) -> bool:
    """Such a layer exchanges rows with other data-parallel ranks, and an idle one runs no round of ours."""
    if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
        return getattr(layer, "custom_op", None) is not None
    return getattr(layer, "parallel_mode", None) is VocabParallelMode.FINE_GRAINED


def _loads_by_layer(transfer: Any) -> bool:
    """Such a connector counts on one layer being saved before the next is awaited. A round has all open at once."""
    connector = transfer and KVConnectorFactory.get_connector_class(transfer)
    return bool(connector and connector.requires_piecewise_for_cudagraph(transfer.kv_connector_extra_config))


class AscendPlatform(VllmPlatform):
    needs_its_kernels = True  # an ACL graph fuses nothing, and torch_npu's operators alone launch more than stock
    stock_ignores_rejections = True  # vllm-ascend takes those steps' lengths from the host, to save a wait
    quantized_caches = ("mxfp8",)

    def __init__(self, speculator: Any, settings: Settings) -> None:
        if settings.k > MAX_K:
            raise ValueError(f"num_speculative_tokens is {settings.k}, and the limit on Ascend is {MAX_K}.")
        super().__init__(speculator, settings)
        self._while_we_draft = ExitStack()
        self._backends = list(dict.fromkeys([settings.backend, "acl"]))
        self._readers = Readers(speculator, has_window=settings.options.window is not None)
        self._workspace = Workspace()

    @staticmethod
    def stock_speculator(name: str) -> type:
        """vllm-ascend looks in this table for vLLM's own methods only."""
        replacements = Patch.ASCEND_SPECULATORS.get()
        if name not in replacements:
            raise NotImplementedError(f"vllm-ascend has no speculator in place of {name}, which this draft needs.")
        return VllmPlatform.stock_speculator(replacements[name])

    @staticmethod
    def reason_in_settings() -> HandOver | None:
        return HandOver.ASCEND_310P if is_310p() else None

    @staticmethod
    def graph_rules(vllm_config: Any) -> GraphRules:
        ascend, spec = get_ascend_config(), vllm_config.speculative_config
        fine_grained = ascend.finegrained_tp_config
        is_split_otherwise = (
            spec.draft_parallel_config.tensor_parallel_size != vllm_config.parallel_config.tensor_parallel_size
        )
        return GraphRules(
            heeds_enforce_eager=True,
            needs_enforce_eager=(
                stock_config_class(spec).speculator_class.endswith(".LiLiCorrSpeculator")
                or ascend.expert_offload_config.enabled
                or (ascend.ascend_compilation_config.enable_static_kernel and is_split_otherwise)
            ),
            needs_graphs=fine_grained.requires_graph(vllm_config),
            ties_data_parallel_ranks=(
                is_drafter_moe_model(vllm_config)
                or fine_grained.lmhead_tensor_parallel_size > 1
                or fine_grained.embedding_tensor_parallel_size > 1
            ),
        )

    def reason_in_draft(self, layers: Sequence[Any], unsharded: Sequence[str]) -> HandOver | None:
        model = self.speculator.model
        vocabularies = [
            module
            for name, module in model.named_modules()
            if isinstance(module, VocabParallelEmbedding) and not name.startswith(tuple(unsharded))
        ]
        connector = self.speculator.vllm_config.kv_transfer_config
        return first_match(
            {
                HandOver.NORM_BIAS: any(getattr(module, "bias_loaded", False) for module in model.modules()),
                HandOver.FINE_GRAINED: any(map(_is_fine_grained, model.modules())),
                HandOver.WHOLE_VOCABULARY: any(layer.tp_size != self.ranks.size for layer in vocabularies),
                HandOver.LAYERWISE_CONNECTOR: len(layers) > 1 and _loads_by_layer(connector),
            }
        )

    def note_who_drafts(self, *, is_our_round: bool) -> None:
        """Beside a block draft, vllm-ascend waits for the device's lengths to build any attention metadata.

        The target needs that only if the host's lengths are not exact. Once built, its builder looks at its
        speculative config for nothing else.
        """
        self._while_we_draft.close()
        is_block_draft = self.speculator.speculative_config.speculator_config.parallel_drafting
        if not (is_our_round and is_block_draft and all(map(self._readers.has_exact_host_lengths, self._attentions()))):
            return
        for group in (group for groups in self.speculator.target_attn_groups for group in groups):
            for builder in group.metadata_builders:
                if type(builder) is Patch.ASCEND_TARGET_LENGTHS.resolve_owner():
                    self._while_we_draft.enter_context(Patch.ASCEND_TARGET_LENGTHS.setting(None, builder))

    def _attentions(self) -> list[Any]:
        return [module for module in self.speculator.model.modules() if isinstance(module, Attention)]

    def is_matrix(self, layer: Any) -> bool:
        """A weight in the NZ format looks like any other, but a slice of it is not a slice of the matrix."""
        return super().is_matrix(layer) and not is_internal_npu_format(layer.weight)

    def whole(self, function: Callable[..., Tensor], trailing: tuple[int, ...], like: Tensor) -> Callable[..., Tensor]:
        """Stream capture records whatever runs, and Ascend's compilers take no opaque call."""
        return function

    def kernels(self) -> dict[str, Callable[[], Operators]]:
        own: Callable[[], Operators] = AscendInt8Operators if self.settings.options.quantization else AscendOperators
        kernels = {"torch_npu's operators": own} | PORTABLE_KERNELS
        # Ascend's compilers cannot take a Triton kernel, and fuse plain operators themselves.
        return kernels if self._backends[0] == "torchair" else {"the fused kernels": self._fused_kernels} | kernels

    def _fused_kernels(self) -> Operators:
        if not HAS_TRITON:
            raise RuntimeError("they need triton-ascend, which vLLM has not found")
        from graph_proposer.round.operators.fused import FusedInt8Operators, FusedOperators

        return (FusedInt8Operators if self.settings.options.quantization else FusedOperators)(get_vectorcore_num())

    def readers(self, attention: Any) -> Sequence[Reader]:
        return self._readers.of(attention, is_compiled=self._backends[0] == "torchair")

    def peak_bytes(self, attentions: Sequence[Any]) -> int:
        return self._workspace.asking_bytes + self._gathered_bytes(attentions)

    def _gathered_bytes(self, attentions: Sequence[Any]) -> int:
        """Only a window is ever gathered. A sliding one is so only without the fused kernels."""
        options = self.settings.options
        may_lack_kernels = options.backend != "auto"
        windows = [options.window or (may_lack_kernels and attention.sliding_window) or 0 for attention in attentions]
        if not any(windows):
            return 0
        positions = min(max(windows) + 2 * BLOCK_SIZE, self.speculator.max_model_len)  # it is cut in whole blocks
        kv_width = attentions[0].num_kv_heads * attentions[0].head_size
        return gather_peak_bytes(self.speculator.max_num_reqs, positions, kv_width)

    def prepare_backends(self, *, calls_layers_whole: bool) -> StepDown | None:
        step = self._start_torchair(calls_layers_whole) if self._backends[0] == "torchair" else None
        if self._backends[0] == "acl":
            self._reserve_workspace()
        return step

    def _reserve_workspace(self) -> None:
        """It is reserved at load, so that vLLM counts it with the weights before it sizes the cache."""
        for attention in self._attentions():
            # If CANN refuses the call, the self-check meets the same error, and there all ranks step down together.
            with suppress(RuntimeError):
                self._readers.reserve(self._workspace, attention)

    def _start_torchair(self, calls_layers_whole: bool) -> StepDown | None:
        if reason := self.why_not_torchair(calls_layers_whole):
            self._backends = ["acl"]
            return StepDown(Failure.UNSUPPORTED_DRAFT, "acl", reason)
        try:
            self.create_backend("torchair")  # now: it cannot set itself up once npugraph_ex has compiled the target
            fault = None
        except Exception as error:
            fault = describe(error)
        if fault := self.peers.agreed(fault):
            self._backends = ["acl"]
            return StepDown(Failure.GRAPH, "acl", f"torchair cannot start ({fault})")
        return None

    def backends(self) -> Sequence[str]:
        return self._backends

    def create_backend(self, name: str) -> Backend:
        if name == "torchair":
            return self._torchair
        return AclBackend(self.speculator.update_stream, self.peers.any, self._workspace)

    def when_graphs_are_released(self, release: Callable[[], None]) -> None:
        """A deep sleep releases the graph managers that it finds on the speculator, and then destroys HCCL's groups."""

        def release_both(release_its_own: Callable[[], None]) -> None:
            release_its_own()
            release()

        for manager in graph_managers(self.speculator).values():
            Patch.RELEASE_GRAPHS.wrap(release_both, manager)

    def drafting(self) -> AbstractContextManager[object]:
        """Routes the draft's experts by its own quantization, not the target's. A stand-alone draft has no experts."""
        config = getattr(self.speculator, "draft_vllm_config", None)
        return nullcontext() if config is None else mrv2_draft_routing_context(config)

    def host_context_lens(self, input_batch: Any) -> NDArray[np.int32]:
        if self._readers.host_misses_trimmed_drafts:
            return super().host_context_lens(input_batch)  # upper bounds
        query_lens = input_batch.num_scheduled_tokens
        if self.speculator.enable_adaptive_verification:  # which may verify fewer drafts than were scheduled
            query_lens = np.diff(input_batch.query_start_loc_np[: input_batch.num_reqs + 1])
        lengths: NDArray[np.int32] = input_batch.seq_lens_np[: input_batch.num_reqs] - query_lens
        return lengths

    @contextmanager
    def saving_layer(self) -> Iterator[None]:
        """In the order of vllm-ascend's attention. A pool may start to save on entry, so this too follows the write."""
        notify_kv_cache_written()
        with attention_transfer_window():
            yield

    def why_not_torchair(self, calls_layers_whole: bool = False) -> str | None:
        speculator, modules = self.speculator, list(self.speculator.model.modules())
        if not all(self.is_matrix(each) for each in modules if isinstance(each, LinearBase | VocabParallelEmbedding)):
            return "the draft has quantized or NZ-format layers, which only stream capture can call whole"
        if calls_layers_whole or is_drafter_moe_model(speculator.vllm_config) or needs_stocks_sampler(speculator):
            return (
                "the round has experts, a sampler or another of vLLM's layers, which only stream capture can call whole"
            )
        if reason := next(filter(None, map(self._readers.why_not_compiled, self._attentions())), None):
            return reason
        if self.settings.options.torchair_mode == "ge" and self.ranks.size > 1:
            return "the draft is sharded across ranks, and GE cannot convert vLLM's all-reduce"
        return None

    @cached_property
    def _torchair(self) -> Backend:
        return TorchairBackend(self.settings.options.torchair_mode, Path(envs.VLLM_CACHE_ROOT, "graph_proposer"))

    def why_no_graph_holds(self, num_tokens: int) -> str | None:
        config = get_mrv2_draft_routing_config() or self.speculator.vllm_config
        default, by_layer = select_draft_moe_comm_routes(num_tokens, config)
        if MoECommType.ALLTOALL in (by_layer.values() or [default]):
            return "experts route this many tokens by all-to-all, which waits for the host"
        return None
