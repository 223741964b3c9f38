"""Which of Ascend's readers can take a layer's cache. Each calls the operator that stock calls for that layer."""

from enum import Enum
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm_ascend.utils import is_deepseek_v41

from graph_proposer.capture.acl_workspace import Workspace
from graph_proposer.engine.platforms.ascend_writes import mxfp8_write, unquantized_write
from graph_proposer.round.attention.ascend import (
    AscendGatherReader,
    BsndReader,
    HeadsFirstReader,
    Pages,
    TndReader,
    as_pages,
    why_not_bsnd,
    why_not_tnd,
)
from graph_proposer.round.attention.reader import Context, Reader

if TYPE_CHECKING:  # each needs a package that not every machine has
    from graph_proposer.round.attention.fa3 import WorkSplitter
    from graph_proposer.round.attention.flash_attn import Planner

logger = init_logger("vllm.graph_proposer")

BLOCK_SIZE = 128  # of every unquantized cache, as vllm-ascend's kernels view it


class Operator(Enum):
    """What reads a layer's cache. Only fused attention takes its lengths from the host."""

    FUSED_ATTENTION = "fused attention"
    FA3 = "FA3"
    FLASH_ATTN = "CANN's FlashAttn"
    MXFP8 = "CANN's quantized FlashAttn"


# By the module of vllm-ascend's implementation. Names, since importing FA3's needs that optional package.
_OPERATORS = {
    "attention_v1": Operator.FUSED_ATTENTION,
    "fa3_v1": Operator.FUSED_ATTENTION,  # stock calls another operator there, to agree with a trainer's
    "flash_attention_v3": Operator.FA3,
    "fa_v1": Operator.FLASH_ATTN,
    "attention_c8_mxfp": Operator.MXFP8,
}


def operator_of(attention: Any) -> Operator | None:
    """Returns None for a backend that we do not know. Its cache may have a known shape and another order."""
    return _OPERATORS.get(type(attention.impl).__module__.removeprefix("vllm_ascend.attention."))


def _has_heads_first(attention: Any) -> bool:
    impl = attention.impl
    return bool(impl.use_hnd_kv_cache if operator_of(attention) is Operator.FA3 else impl.use_bnsd_kv_cache)


def _none(reason: str | None) -> list[Reader]:
    """Returns no readers, and logs why."""
    logger.info("graph-proposer cannot read the draft's cache in place: attention cannot take %s.", reason)
    return []


class Readers:
    def __init__(self, speculator: Any, *, has_window: bool) -> None:
        self._speculator = speculator
        self._has_window = has_window
        # By sliding window, since layers share a plan of their work only if they read the same lengths.
        self._splitters: dict[int | None, WorkSplitter] = {}
        self._planners: dict[int | None, Planner] = {}

    def of(self, attention: Any, *, is_compiled: bool) -> list[Reader]:
        """Best first. Gathering costs the block table's full width, far more than stock does, so it needs a window."""
        operator, cache = operator_of(attention), attention.kv_cache
        if operator is Operator.MXFP8:
            return _none("a sliding window in MXFP8") if attention.sliding_window else [self._mxfp8(attention)]
        if operator is None or isinstance(cache, Tensor) or len(cache) != 2 or cache[0].dtype != self._speculator.dtype:
            return _none(f"the cache of {type(attention.impl).__name__}")
        has_heads_first = _has_heads_first(attention)
        keys, values = (each.transpose(1, 2) if has_heads_first else each for each in cache)
        if keys.shape[2:] != (attention.num_kv_heads, attention.head_size) or not (pages := as_pages(keys, values)):
            return _none(f"a cache of shape {list(keys.shape)} and strides {list(keys.stride())}")

        write = unquantized_write(attention, has_heads_first=has_heads_first)
        readers, reason = list[Reader](), why_not_tnd(pages, attention.num_heads)
        if operator is Operator.FLASH_ATTN:
            from graph_proposer.round.attention.flash_attn import FlashAttnReader

            planner = self._planner(attention)
            readers.append(FlashAttnReader(keys, values, planner, write, has_heads_first=has_heads_first))
        elif operator is Operator.FA3:
            if has_heads_first:  # its published source ignores strides
                reason = "heads before positions on FA3"
            elif not reason:
                from graph_proposer.round.attention.fa3 import Fa3Reader, WorkSplitter

                splitter = self._splitters.setdefault(attention.sliding_window, WorkSplitter())
                readers.append(Fa3Reader(keys, values, splitter))
        elif not self.has_exact_host_lengths(attention):
            reason = "host lengths that are only upper bounds"
        elif has_heads_first:
            if not reason:
                readers.append(HeadsFirstReader(keys, values, write))
        else:
            if not reason and not is_compiled:  # Ascend's compilers would copy the strided cache
                readers.append(TndReader(keys, values))
            if not (reason := why_not_bsnd(pages, attention.num_heads, self._speculator.max_model_len)):
                readers.append(BsndReader(keys, values))

        readers = readers or _none(reason)
        if self._has_window:
            readers.append(AscendGatherReader(keys, values, write))
        return readers

    def why_not_compiled(self, attention: Any) -> str | None:
        operator = operator_of(attention)
        if operator is Operator.FUSED_ATTENTION:
            is_strided = _has_heads_first(attention)
            return "the draft's cache has heads before positions, and a compiler would copy it" if is_strided else None
        return operator and f"the draft's attention is {operator.value}, which only stream capture can call"

    def reserve(self, workspace: Workspace, attention: Any) -> None:
        """Makes room for the best reader's largest call. There is no cache yet, so it is made on one empty block."""
        if operator_of(attention) is not Operator.FUSED_ATTENTION:
            return
        speculator = self._speculator
        zeros = partial(torch.zeros, dtype=speculator.dtype, device=speculator.device)
        block = zeros(1, BLOCK_SIZE, attention.num_kv_heads, attention.head_size)
        pages = Pages(block, block, per_block=1)
        reader: Reader
        if why_not_tnd(pages, attention.num_heads):
            if why_not_bsnd(pages, attention.num_heads, speculator.max_model_len):
                return
            reader = BsndReader(block, block)
        elif _has_heads_first(attention):
            block = block.transpose(1, 2).contiguous().transpose(1, 2)
            reader = HeadsFirstReader(block, block)
        else:
            reader = TndReader(block, block)
        num_reqs, max_blocks = speculator.max_num_reqs, -(-speculator.max_model_len // BLOCK_SIZE)
        table, lengths = zeros(num_reqs, max_blocks, dtype=torch.int32), zeros(num_reqs, dtype=torch.int32)
        context = Context(table, lengths, host_lengths=[0] * num_reqs)
        query = zeros(num_reqs, speculator.num_speculative_steps + 1, attention.num_heads, attention.head_size)
        workspace.reserve(lambda: reader.open(context)(query), context.host_lengths)

    def has_exact_host_lengths(self, attention: Any) -> bool:
        """Errs on the safe side of the runner's _can_skip_spec_cpu_length_sync, whose other cases go to stock."""
        speculator = self._speculator
        model_can_skip = getattr(speculator.model_state, "can_skip_spec_cpu_length_sync", bool)
        return not (
            operator_of(attention) in (Operator.FA3, Operator.FLASH_ATTN)
            or self.host_misses_trimmed_drafts
            or model_can_skip()
            or is_deepseek_v41(speculator.vllm_config.model_config.hf_config)
        )

    @cached_property
    def host_misses_trimmed_drafts(self) -> bool:
        """Adaptive verification trims on the device. The runner reads that back only for a target's fused attention."""
        speculator = self._speculator
        return bool(speculator.enable_adaptive_verification) and not any(
            group.backend.__name__ in ("AscendAttentionBackend", "AscendMLABackend")
            and not set(group.layer_names) <= set(speculator.draft_attn_layer_names)
            for groups in speculator.target_attn_groups
            for group in groups
        )

    def _mxfp8(self, attention: Any) -> Reader:
        from graph_proposer.round.attention.mxfp8 import Mxfp8Cache, Mxfp8Reader

        cache = Mxfp8Cache(*attention.kv_cache)
        return Mxfp8Reader(cache, attention.v_cache_scale.data, mxfp8_write(attention), self._planner(attention))

    def _planner(self, attention: Any) -> "Planner":
        from graph_proposer.round.attention.flash_attn import Planner

        return self._planners.setdefault(attention.sliding_window, Planner())
