"""Checkpoints in MXFP8, and vLLM's emulation of that format."""

import pytest
import torch

from tests.engine.wiring import with_tensors
from tests.support.heads import Checkpoint

MXFP8 = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


@pytest.fixture
def mxfp8_on_the_host(monkeypatch):
    """vLLM's own emulation, which keeps the weights in 8 bits and widens them on each call."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms import current_platform

    monkeypatch.setitem(linear._POSSIBLE_MXFP8_KERNELS, current_platform._enum, [linear.EmulationMxfp8LinearKernel])
    monkeypatch.setenv("VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD", "0")


def quantized(checkpoint):
    """Every matrix but the embedding in MXFP8, and a plain checkpoint of the values that this stands for."""
    packed, plain = {}, {}
    for name, tensor in checkpoint.tensors.items():
        if tensor.dim() == 2 and "embed" not in name:
            groups = tensor.unflatten(1, (-1, 32))
            exponents = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 448).log2().ceil()
            values = (groups / 2**exponents).to(torch.float8_e4m3fn)
            packed |= {name: values.flatten(1), f"{name}_scale": (exponents[..., 0] + 127).to(torch.uint8)}
            plain[name] = (values.float() * 2**exponents).flatten(1)
    group = {"targets": ["Linear", "re:.*lm_head"], "weights": MXFP8}
    scheme = {"quant_method": "compressed-tensors", "format": "mxfp8-quantized", "config_groups": {"all": group}}
    stored = Checkpoint(checkpoint.config | {"quantization_config": scheme}, checkpoint.tensors | packed)
    return stored, with_tensors(checkpoint, plain)
