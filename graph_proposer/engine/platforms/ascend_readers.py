"""Which of Ascend's readers can take a layer's cache."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm_ascend.utils import is_deepseek_v41

from graph_proposer.capture.acl_workspace import Workspace
from graph_proposer.round.attention.ascend import (
    AscendGatherReader,
    BsndReader,
    Pages,
    TndReader,
    as_pages,
    why_not_bsnd,
    why_not_tnd,
)
from graph_proposer.round.attention.reader import Context, Reader

if TYPE_CHECKING:
    from graph_proposer.round.attention.fa3 import WorkSplitter

logger = init_logger("vllm.graph_proposer")

_PLAIN_BACKENDS = "attention_v1", "fa_v1", "fa3_v1", "flash_attention_v3"  # their modules in vllm-ascend
BLOCK_SIZE = 128  # of every cache, as vllm-ascend's kernels view it

# Targets whose runner stops telling the host of rejections once a DSpark draft's attention takes the device's lengths.
_ON_DEVICE_LENGTHS = "MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration", "GlmMoeDsaForCausalLM"


def runs_on_fa3(attention: Any) -> bool:
    """By name, since importing that backend needs the optional FA3 package."""
    return type(getattr(attention, "impl", None)).__module__ == "vllm_ascend.attention.flash_attention_v3"


def _keeps_a_plain_cache(attention: Any) -> bool:
    """Whether keys and values are each [blocks, block_size, kv_heads, dim]. Another order may have the same shape."""
    if attention.attn_backend.__module__.removeprefix("vllm_ascend.attention.") not in _PLAIN_BACKENDS:
        return False
    return not (attention.impl.use_hnd_kv_cache if runs_on_fa3(attention) else attention.impl.use_bnsd_kv_cache)


class Readers:
    def __init__(self, speculator: Any, *, has_window: bool) -> None:
        self._speculator, self._has_window = speculator, has_window
        self._splitters: dict[int | None, WorkSplitter] = {}

    def of(self, attention: Any, *, is_compiled: bool) -> list[Reader]:
        """Best first. Gathering costs the block table's full width, far more than stock does, so it needs a window."""
        cache = attention.kv_cache
        if not _keeps_a_plain_cache(attention) or isinstance(cache, Tensor) or len(cache) != 2:
            return []
        keys, values = cache
        if keys.shape[2:] != (attention.num_kv_heads, attention.head_size) or not (pages := as_pages(keys, values)):
            return []

        readers, reason = list[Reader](), why_not_tnd(pages, attention.num_heads)
        if runs_on_fa3(attention):  # beside which the runner leaves the host's lengths as upper bounds
            if not reason:
                from graph_proposer.round.attention.fa3 import Fa3Reader

                readers.append(Fa3Reader(keys, values, self._splitter(attention.sliding_window)))
        elif self._host_misses_rejections(attention):
            reason = "host lengths that are only upper bounds"
        else:
            if not reason and not is_compiled:  # Ascend's compilers would copy the strided cache
                readers.append(TndReader(keys, values))
            if not (reason := why_not_bsnd(pages, attention.num_heads, self._speculator.max_model_len)):
                readers.append(BsndReader(keys, values))

        if not readers:
            logger.info("graph-proposer cannot read the draft's cache in place: attention cannot take %s.", reason)
        if self._has_window:
            readers.append(AscendGatherReader(keys, values))
        return readers

    def reserve(self, workspace: Workspace, attention: Any) -> None:
        """Makes room for the best reader's largest call. There is no cache yet, so it is made on one empty block."""
        if runs_on_fa3(attention):  # which does not call fused attention
            return
        speculator = self._speculator
        zeros = partial(torch.zeros, dtype=speculator.dtype, device=speculator.device)
        block = zeros(1, BLOCK_SIZE, attention.num_kv_heads, attention.head_size)
        pages = Pages(block, block, per_block=1)
        reader: Reader
        if not why_not_tnd(pages, attention.num_heads):
            reader = TndReader(block, block)
        elif not why_not_bsnd(pages, attention.num_heads, speculator.max_model_len):
            reader = BsndReader(block, block)
        else:
            return
        num_reqs, max_blocks = speculator.max_num_reqs, -(-speculator.max_model_len // BLOCK_SIZE)
        table, lengths = zeros(num_reqs, max_blocks, dtype=torch.int32), zeros(num_reqs, dtype=torch.int32)
        context = Context(table, lengths, host_lengths=[0] * num_reqs)
        query = zeros(num_reqs, speculator.num_speculative_steps + 1, attention.num_heads, attention.head_size)
        workspace.reserve(lambda: reader.open(context)(query), context.host_lengths)

    def _splitter(self, sliding_window: int | None) -> "WorkSplitter":
        """Layers with the same window read the same lengths, so they share one."""
        from graph_proposer.round.attention.fa3 import WorkSplitter

        return self._splitters.setdefault(sliding_window, WorkSplitter())

    def has_exact_host_lengths(self, attention: Any) -> bool:
        return not (runs_on_fa3(attention) or self._host_misses_rejections(attention))

    def _host_misses_rejections(self, attention: Any) -> bool:
        """Mirrors the runner's _can_skip_spec_cpu_length_sync. Its other cases are drafts that go to stock."""
        speculator, target = self._speculator, self._speculator.vllm_config.model_config
        model_can_skip = getattr(speculator.model_state, "can_skip_spec_cpu_length_sync", bool)
        takes_device_lengths = attention.attn_backend.__module__ == "vllm_ascend.attention.fa_v1"
        return bool(
            model_can_skip()
            or is_deepseek_v41(target.hf_config)
            or (speculator.method == "dspark" and takes_device_lengths and target.architecture in _ON_DEVICE_LENGTHS)
        )
