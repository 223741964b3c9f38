"""Writes to the caches whose layout only vllm-ascend's own operators know. Each function returns a reader's `Write`."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm_ascend.attention import attention_c8_mxfp as mxfp
from vllm_ascend.device.device_op import DeviceOperator

from graph_proposer.round.attention.ascend import Write


def unquantized_write(attention: Any, *, has_heads_first: bool) -> Write:
    """With heads before positions, the operator differs from chip to chip."""
    keys, values = attention.kv_cache

    def write(key: Tensor, value: Tensor, slots: Tensor) -> None:
        DeviceOperator.reshape_and_cache(key, value, keys, values, slots, use_bnsd=has_heads_first)

    return write


def mxfp8_write(attention: Any) -> Write:
    """These are the steps of that backend's `forward`, without its calls to a KV connector."""
    keys, values, key_scales, _ = attention.kv_cache

    def write(key: Tensor, value: Tensor, slots: Tensor) -> None:
        key, scales = torch_npu.npu_dynamic_mx_quant(key, dst_type=torch.float8_e4m3fn)
        reciprocals = attention.v_cache_scale_float_reciprocal
        value = torch_npu.npu_quantize(value.flatten(1), reciprocals, None, torch.float8_e4m3fn, -1, False)
        mxfp.scatter_mxfp_pa_nz_kv_cache(key, value.view(key.shape), keys, values, slots)
        places = mxfp.mxfp_k_scale_slot_index(slots, block_size=keys.shape[3])
        mxfp.scatter_mxfp_k_scale_cache(scales.view(torch.uint8), key_scales, places)

    return write
