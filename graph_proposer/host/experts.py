"""Unquantized MoE layers. vLLM gives an out-of-tree platform no experts of its own."""

from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


class HostExperts(UnquantizedFusedMoEMethod):
    """Runs every expert on every token, so that shapes are static and a draft graph can hold the layer."""

    is_monolithic = True  # leaves routing to us, since the layer's own router needs CUDA

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Tensor:
        if layer.activation != MoEActivation.SILU or self.moe.has_bias or layer.apply_router_weight_on_input:
            raise NotImplementedError("The host platform has only SiLU experts without bias, weighted at the output.")
        weights, chosen = select_experts(
            x,
            router_logits,
            top_k=layer.top_k,
            use_grouped_topk=layer.use_grouped_topk,
            renormalize=layer.renormalize,
            topk_group=layer.topk_group,
            num_expert_group=layer.num_expert_group,
            custom_routing_function=layer.custom_routing_function,
            scoring_func=layer.scoring_func,
            routed_scaling_factor=layer.routed_scaling_factor,
            e_score_correction_bias=layer.e_score_correction_bias,
        )
        shares = weights.new_zeros(router_logits.shape).scatter(1, chosen.long(), weights).T  # [experts, num_tokens]
        if layer.expert_map is not None:  # expert -> its index on this rank, or -1
            shares = shares[layer.expert_map.argsort()[-len(layer.w2_weight) :]]
        gate, up = (x @ layer.w13_weight.mT).chunk(2, -1)  # [experts, num_tokens, intermediate]
        outputs = (F.silu(gate) * up) @ layer.w2_weight.mT
        mixed: Tensor = (outputs * shares[..., None]).sum(0)
        return mixed.to(x.dtype)


def _without_the_opaque_operator(runner: Any) -> Any:
    """Returns the function inside vLLM's MoE operator, so that our graphs record its kernels as a device's would."""
    return moe_runner._moe_forward if runner.shared_experts is None else moe_runner._moe_forward_shared


@cache  # a process may start several engines
def install() -> None:
    UnquantizedFusedMoEMethod.register_oot(HostExperts)
    moe_runner.MoERunner._select_forward = _without_the_opaque_operator
