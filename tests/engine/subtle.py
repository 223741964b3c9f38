"""Faults that move a tensor only a little, and honest differences that must pass. Each takes pytest's monkeypatch.

A fault's `size` is 1 as the tests plant it, and it fades to nothing at 0.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch
import torch.nn.functional as F

from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.round.attention.layer import LayerAttention
from graph_proposer.round.operators.portable import Operators
from tests.engine import faults
from tests.support.swap import swapped


def in_weights(change, monkeypatch):
    """`change` takes the borrowed weights and vLLM's loaded draft, and returns the fields to replace."""
    from graph_proposer.engine.stock import VllmDraft

    find_module = VllmDraft.module

    def faulty(stock):
        module = find_module(stock)
        sound = module.architecture

        def borrow(view):
            weights = sound.borrow(view)
            return replace(weights, **change(weights, module))

        module.architecture = replace(sound, borrow=borrow)
        return module

    monkeypatch.setattr(VllmDraft, "module", faulty)


def in_last_layer(change, monkeypatch):
    """`change` takes the last layer's borrowed weights and vLLM's own layer, and returns the fields to replace."""

    def layers(weights, draft):
        *others, last = weights.layers
        return {"layers": [*others, replace(last, **change(last, draft.layers[-1]))]}

    in_weights(layers, monkeypatch)


def _in_angles(change, monkeypatch):
    """`change` takes positions [length, 1] and frequencies, and returns what to add to the angles."""

    def table(weights, draft):
        cos, sin = weights.cos_sin.double().chunk(2, -1)
        turned = torch.complex(cos, sin) * torch.exp(1j * change(torch.arange(len(cos))[:, None], sin[1].atan2(cos[1])))
        return {"cos_sin": torch.cat([turned.real, turned.imag], -1).to(weights.cos_sin)}

    in_weights(table, monkeypatch)


def rope_base(monkeypatch, size=1):
    """The rotary table has twice the base that it should."""
    _in_angles(lambda p, f: p * f * ((1 + size) ** (-torch.arange(len(f)) / len(f)) - 1), monkeypatch)


def rope_scaling(monkeypatch, size=1):
    """Past position 2,000, the slower half of the dimensions turns a tenth slower still."""
    _in_angles(lambda p, f: (p - 2000).clamp(min=0) * f * (f < f.median()) * -size / 10, monkeypatch)


def _in_queries(change, monkeypatch):
    attend, open_contexts = LayerAttention.__call__, BlockRound._open_contexts

    def changing(read):
        return lambda query, positions: read(query.copy_(change(query)), positions)  # in place, for the tail too

    monkeypatch.setattr(LayerAttention, "__call__", lambda self, query, *rest: attend(self, change(query), *rest))
    monkeypatch.setattr(BlockRound, "_open_contexts", lambda *args: list(map(changing, open_contexts(*args))))


def attention_scale(monkeypatch, size=1):
    _in_queries(lambda query: query * (1 + size / 10), monkeypatch)


def dropped_bias(monkeypatch, size=1):
    def change(weights, layer):
        return {"qkv_proj": weights.qkv_proj._replace(bias=weights.qkv_proj.bias * (1 - size))}

    in_last_layer(change, monkeypatch)


def ignored_norm_weight(monkeypatch, size=1):
    def change(weights, layer):
        weight = weights.post_attention_layernorm
        return {"post_attention_layernorm": weight + (1 - weight) * size}

    in_last_layer(change, monkeypatch)


def residual_after_norm(monkeypatch, size=1):
    add_rms_norm = Operators.add_rms_norm

    def faulty(*args):
        normed, total = add_rms_norm(*args)
        return normed, total.lerp(normed, size)

    monkeypatch.setattr(Operators, "add_rms_norm", faulty)


def ignored_expert_scale(monkeypatch, size=1):
    def change(weights, layer):
        def experts(x):
            with ExitStack() as stack:
                for module in layer.mlp.modules():
                    if factor := vars(module).get("routed_scaling_factor"):
                        stack.enter_context(swapped(module, "routed_scaling_factor", factor + (1 - factor) * size))
                return weights.experts(x)

        return {"experts": experts}

    in_last_layer(change, monkeypatch)


FAULTS = {
    "another RoPE base": rope_base,
    "a RoPE scaling past position 2,000": rope_scaling,
    "an attention scale off by 10%": attention_scale,
    "a dropped bias": dropped_bias,
    "an ignored norm weight": ignored_norm_weight,
    "the residual taken after a norm": residual_after_norm,
    "an ignored expert scaling factor": ignored_expert_scale,
}


def in_graphs(plant, monkeypatch):
    """Plants a fault in the graphs alone. This works for faults that change code, and not for those in weights."""
    faults.in_capture(lambda buffers, meanwhile: plant(meanwhile), monkeypatch)


def fused_rounding(monkeypatch):
    """Rounds like kernels that keep float32 inside, and like one that scales its queries before their product."""

    def add_rms_norm(self, x, residual, weight, eps):
        total = x.float() + residual
        return (F.rms_norm(total, weight.shape, eps=eps) * weight).to(x.dtype), total.to(x.dtype)

    swiglu = Operators.swiglu
    monkeypatch.setattr(Operators, "add_rms_norm", add_rms_norm)
    monkeypatch.setattr(Operators, "swiglu", lambda self, x: swiglu(self, x.float()).to(x.dtype))
    _in_queries(lambda query: query * 0.3 / 0.3, monkeypatch)


def split_sums(monkeypatch):
    """Rounds like a matmul that sums four parts of its input in 16 bits, as four ranks do."""

    def linear(self, dense):
        def multiply(x):
            parts = zip(x.chunk(4, -1), dense.weight.chunk(4, -1), strict=True)
            return sum(F.linear(*part) for part in parts) + (0 if dense.bias is None else dense.bias)

        return multiply

    monkeypatch.setattr(Operators, "linear", linear)
