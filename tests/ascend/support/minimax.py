"""A tiny MiniMax-M3 of vllm-ascend's own class, and a draft with the settings of nvidia/MiniMax-M3-DSpark."""

import torch
import torch.nn.functional as F

from tests.ascend.support import models
from tests.support.blocks import random_block
from tests.support.heads import Checkpoint


def target(**shape):
    """One layer of grouped-query attention and then sparse ones, as in the real model. It has no experts or vision."""
    config, tensors = models.target()
    config = (
        {name: x for name, x in config.items() if name != "architectures"}
        | shape
        | {"model_type": "minimax_m3_vl_text"}
    )
    config |= {"layer_types": ["full_attention", *["minimax_m3_sparse"] * (models.LAYERS - 1)]}
    config |= {"mlp_layer_types": ["dense"] * models.LAYERS, "dense_intermediate_size": config["intermediate_size"]}
    config |= {"index_n_heads": config["num_key_value_heads"], "index_head_dim": 128, "rotary_dim": 64}
    for layer in (f"model.layers.{index}.self_attn" for index in range(1, models.LAYERS)):
        for name, heads in (("index_q", config["index_n_heads"]), ("index_k", 1)):
            tensors[f"{layer}.{name}_proj.weight"] = torch.zeros(heads * 128, config["hidden_size"])
            tensors[f"{layer}.{name}_norm.weight"] = torch.zeros(128)
    whole = {"architectures": ["MiniMaxM3SparseForConditionalGeneration"], "model_type": "minimax_m3_vl"}
    return Checkpoint(whole | {"text_config": config}, {f"language_model.{name}": x for name, x in tensors.items()})


def draft(window, **shape):
    """Every layer slides, and sees its whole block. It borrows the target's output layer, so some drafts are right."""
    sliding = {"layer_types": ["sliding_attention"] * 2, "sliding_window": window, "block_size": 8}
    checkpoint = random_block("dspark", **shape, **sliding)
    checkpoint.config["dflash_config"] = {"use_swa": True, "swa_window_size": window, "causal": False}
    checkpoint.tensors["markov_head.markov_w2.weight"][4:] = 0
    return checkpoint


def without_cann_kernels():
    """A sparse layer adds nothing, but keeps its two caches, which the draft's lie beside."""
    from vllm_ascend.models.minimax_m3 import minimax_m3, msa_m3

    def swiglu(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    minimax_m3.MiniMaxM3SparseAttention.forward = lambda self, positions, hidden_states: torch.zeros_like(hidden_states)
    msa_m3.AscendMiniMaxM3SparseMetadataBuilder._prepare_decode_gbsa_metadata = lambda *args, **kwargs: None
    minimax_m3.MiniMaxM3SwiGLUOAI.forward = swiglu
