"""CPU kernels for the operators that vllm-ascend's MoE layer launches on one data-parallel rank, unquantized."""

import torch


def gating(x, k, *, bias=None, group_select_mode=0, renorm=0, norm_type=0, routed_scaling_factor=1.0):
    """With one group of experts, which makes the way of selecting groups moot."""
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights = weights / weights.sum(1, keepdim=True)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


def sort_by_expert(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    """The rows in their experts' order, where each went, and how many each expert has."""
    assert expert_tokens_num_flag and expert_tokens_num_type == 1 and list(active_expert_range) == [0, expert_num]
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, torch.empty(active_num)


def grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    assert (split_item, group_type, group_list_type) == (2, 0, 1), "rows are split by counts, and the output is one"
    groups = zip(x[0].split(group_list.tolist()), weight[0], strict=True)
    return [torch.cat([rows.float() @ matrix.float() for rows, matrix in groups]).to(x[0].dtype)]


def unsort(permuted_tokens, sorted_indices, probs=None):
    rows = permuted_tokens[sorted_indices].unflatten(0, probs.shape)
    return (rows.float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


KERNELS = {
    "npu_moe_gating_top_k": gating,
    "npu_moe_init_routing_v2": sort_by_expert,
    "npu_grouped_matmul": grouped_matmul,
    "npu_moe_token_unpermute": unsort,
}
