"""Checkpoints as ModelSlim, the vendor's quantizer, writes them for `--quantization ascend`."""

import json
import re
from pathlib import Path

import torch

from tests.ascend.support import models
from tests.support.heads import Checkpoint

_W8A8 = re.compile(r".*\.(self_attn|mlp)\.\w+_proj\.weight")  # experts stay in 16 bits


def save(checkpoint, folder, *, in_int8, with_value_scales=False):
    """`with_value_scales` adds what `--kv-cache-dtype mxfp8` needs: an exponent for each channel of the values."""
    tensors, kinds = dict(checkpoint.tensors), dict.fromkeys(checkpoint.tensors, "FLOAT")
    for name, weight in checkpoint.tensors.items():
        if in_int8 and _W8A8.fullmatch(name):
            scales = weight.abs().amax(1, keepdim=True) / 127
            parts = {"": (weight / scales).round().to(torch.int8), "_scale": scales, "_offset": 0 * scales}
            tensors |= {name + suffix: part for suffix, part in parts.items()}
            kinds |= {name + suffix: "W8A8_DYNAMIC" for suffix in parts}
        if with_value_scales and name.endswith("v_proj.weight"):
            exponents = 121 + torch.arange(len(weight)) % 3  # they hold values up to 7, 14 and 28
            tensors[name.replace("v_proj.weight", "fa_v.scale")] = exponents.to(torch.uint8)[:, None]
    path = models.save(Checkpoint(checkpoint.config, tensors), folder)
    Path(path, "quant_model_description.json").write_text(json.dumps(kinds))
    return path
