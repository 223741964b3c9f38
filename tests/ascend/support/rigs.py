"""Rigs on vllm-ascend's cache layout, with Ascend's operators."""

from functools import partial

import pytest
import torch

from graph_proposer.round.attention.ascend import BsndReader, TndReader
from graph_proposer.round.operators.ascend import AscendOperators
from graph_proposer.round.operators.fused import FusedOperators
from tests.ascend.support.no_device import DEVICE, HAS_NPU
from tests.support.heads import random_head
from tests.support.rig import Rig

needs_npu = pytest.mark.skipif(not HAS_NPU, reason="needs an NPU")
needs_stand_in = pytest.mark.skipif(HAS_NPU, reason="checks the stand-ins for a device, or would hang a real one")

BLOCK_SIZE = 128
CORES = 40 if HAS_NPU else 3  # few, so that a program loops over several items


def interleaved(blocks, *block_shape, **where):
    """A block of keys, then a block of values, and so on."""
    return torch.empty(blocks, 2, *block_shape, **where).unbind(1)


def heads_first(blocks, block_size, kv_heads, dim, **where):
    return [cache.transpose(1, 2) for cache in interleaved(blocks, kv_heads, block_size, dim, **where)]


def separate(*shape, **where):
    return torch.empty(shape, **where), torch.empty(shape, **where)


def small_head(**overrides):
    """Long enough for a context to cross a block's edge."""
    return random_head(**{"max_position_embeddings": BLOCK_SIZE + 32, "head_dim": 64} | overrides)


def unfused():
    """What torchair compiles, and what `acl` steps down to."""
    return {"reader": BsndReader, "operators": AscendOperators()}


def fa3_readers():
    """Makes the readers of one draft."""
    pytest.importorskip("flash_attn_npu_3", reason="FA3 is optional")
    from graph_proposer.round.attention.fa3 import Fa3Reader, WorkSplitter

    return partial(Fa3Reader, splitter=WorkSplitter())


def flash_attn_readers(**layout):
    if HAS_NPU and "950" not in torch.npu.get_device_name():
        pytest.skip("vllm-ascend calls CANN's FlashAttn on the 950 only")
    from graph_proposer.round.attention.flash_attn import FlashAttnReader, Planner

    return partial(FlashAttnReader, planner=Planner(), **layout)


def readers_named(kind):
    if kind in ("FA3", "FlashAttn"):
        return fa3_readers() if kind == "FA3" else flash_attn_readers()
    return {"TND": TndReader, "BSND": BsndReader}[kind]


def ascend_rig(head, k, backend=None, buckets=(), **overrides):
    # float16 by default: its ties are 8 times narrower than bfloat16's, so fewer wrong drafts can pass for one.
    settings = {"dtype": torch.float16, "allocate": interleaved, "reader": TndReader}
    settings["operators"] = FusedOperators(CORES)
    return Rig(head, k, backend, buckets, device=DEVICE, block_size=BLOCK_SIZE, **settings | overrides)
