"""The other engine tests' checkpoints, with heads of the size that vllm-ascend's own attention needs."""

import re

from tests.ascend.support.models import SHAPE
from tests.engine import families
from tests.support.heads import Checkpoint


def _widened(checkpoint):
    """Each head's dimensions, repeated."""
    config, tensors = checkpoint
    dim, times = config["head_dim"], SHAPE["head_dim"] // config["head_dim"]

    def widen(name, tensor):
        if "self_attn.q_proj" in name:
            tensor = tensor / times**0.5  # the scores stay as they were
        if re.search(r"self_attn\.[qkv]_(proj|norm)", name):
            return tensor.unflatten(0, (-1, 1, dim)).repeat_interleave(times, 1).flatten(0, 2)
        if "self_attn.o_proj" in name:
            return tensor.unflatten(1, (-1, 1, dim)).repeat_interleave(times, 2).flatten(1) / times
        return tensor

    rope = config.get("rope_parameters", {})
    # vllm-ascend sizes a buffer by this key, and does not look where Transformers moves partial_rotary_factor.
    config = config | {"rotary_dim": int(SHAPE["head_dim"] * (config | rope).get("partial_rotary_factor", 1))}
    if rope:
        config = config | {"rope_parameters": rope | {"mrope_section": [n * times for n in rope["mrope_section"]]}}
    return Checkpoint(config | SHAPE, {name: widen(name, tensor) for name, tensor in tensors.items()})


def widened(pair):
    return pair._replace(target=_widened(pair.target), draft=pair.draft and _widened(pair.draft))


def hybrid_qwen3_5(experts=True):
    """Its first layer has linear attention, whose state makes a scheduled block two of the cache's."""
    pair = families.qwen3_5(experts)
    config, tensors = pair.target
    config |= {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
    config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layer, linear = "model.layers.0.linear_attn", families.Tensors()
    for name, rows in (("qkv", 1024), ("z", 512), ("b", 4), ("a", 4)):
        linear.linear(f"{layer}.in_proj_{name}", rows, families.HIDDEN)
    linear.linear(f"{layer}.out_proj", families.HIDDEN, 512, 0.1)
    linear.linear(f"{layer}.conv1d", 1024, 4)
    linear.norm(f"{layer}.norm", width=128)
    linear[f"{layer}.conv1d.weight"].unsqueeze_(1)
    linear |= {f"{layer}.{name}": linear[f"{layer}.norm.weight"][:4].clone() for name in ("A_log", "dt_bias")}
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith("model.layers.0.self_attn")}
    return pair._replace(target=Checkpoint(config, kept | linear))


def with_vision(text_model):
    """Qwen3.5 is published inside a multimodal wrapper. `--language-model-only` leaves out its tower."""
    config = {
        "architectures": [text_model.config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text_model.config["model_type"].removesuffix("_text"),
        "text_config": text_model.config,
        "vision_config": {"depth": 0, "hidden_size": 32, "num_heads": 2, "out_hidden_size": families.HIDDEN},
    }
    tensors = {name.replace("model.", "model.language_model."): x for name, x in text_model.tensors.items()}
    return Checkpoint(config, tensors)
