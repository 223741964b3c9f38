"""CPU kernels for the operators that vllm-ascend's MoE layer launches, unquantized.

Those that exchange tokens among ranks (MC2) do so over gloo, in the process group that their HCCL name stands for.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

GROUPS = {}  # by HCCL name


def gating(x, k, *, bias=None, group_select_mode=0, renorm=0, norm_type=0, routed_scaling_factor=1.0):
    """With one group of experts, which makes the way of selecting groups moot."""
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    experts = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, experts)
    if renorm or norm_type:
        weights = weights / weights.sum(1, keepdim=True)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), scores


def _own_choices(experts, first, stop):
    """Returns the flat indices of the choices of experts `first` to `stop`, in the experts' order, and their counts."""
    local = experts.flatten() - first
    (choices,) = ((local >= 0) & (local < stop - first)).nonzero(as_tuple=True)
    return choices[local[choices].argsort(stable=True)], local[choices].bincount(minlength=stop - first)


def _padded(x, rows, value):
    assert len(x) <= rows
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), value)])


def sort_by_expert(
    x, expert_idx, *, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, active_expert_range
):
    """The rows in their experts' order, where each went (-1 if to another rank), and how many each expert has."""
    assert expert_tokens_num_flag and expert_tokens_num_type == 1 and active_expert_range[1] <= expert_num
    order, counts = _own_choices(expert_idx, *active_expert_range)
    places = torch.full((active_num,), -1, dtype=torch.int32)
    places[order] = torch.arange(len(order), dtype=torch.int32)
    return _padded(x[order // expert_idx.shape[1]], active_num, 0), places, counts, torch.empty(active_num)


def grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type=0):
    assert (split_item, group_type) == (2, 0), "rows are split, and the output is one"
    counts = (group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))).tolist()
    groups = zip(x[0][: sum(counts)].split(counts), weight[0], strict=True)
    products = torch.cat([rows.float() @ matrix.float() for rows, matrix in groups])
    return [_padded(products.to(x[0].dtype), len(x[0]), 0)]


def sort(tokens, indices, num_out_tokens=None):
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1:].numel()], order.argsort().int()


def unsort(permuted_tokens, sorted_indices, probs=None, padded_mode=False, restore_shape=None):
    rows = permuted_tokens[sorted_indices]
    if probs is None:
        return rows
    return (rows.unflatten(0, probs.shape).float() * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _of_all_ranks(x, group):
    gathered = x.new_empty(len(x) * group.size(), *x.shape[1:])
    dist.all_gather_into_tensor(gathered, x.contiguous(), group=group)
    return gathered


def dispatch(
    x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, *, x_active_mask=None, global_bs=0,
    expert_token_nums_type=1, group_tp="", tp_world_size=0,
):  # fmt: skip
    """With no `global_bs`, all ranks must have as many tokens. A token that the mask hides goes to no expert."""
    group, num_local = GROUPS[group_ep], moe_expert_num // ep_world_size
    assert (group.size(), group.rank()) == (ep_world_size, ep_rank_id) and 0 < len(x) <= 512
    rows = global_bs // ep_world_size or len(x)
    assert set(_of_all_ranks(torch.tensor([rows]), group).tolist()) == {rows}, "as many tokens on every rank"
    if x_active_mask is not None:
        assert x_active_mask.tolist() == sorted(x_active_mask.tolist(), reverse=True), "active tokens come first"
        expert_ids = torch.where(x_active_mask[:, None], expert_ids, -1)
    tokens, experts = _of_all_ranks(_padded(x, rows, 0), group), _of_all_ranks(_padded(expert_ids, rows, -1), group)
    order, counts = _own_choices(experts, ep_rank_id * num_local, (ep_rank_id + 1) * num_local)
    room = len(tokens) * min(num_local, experts.shape[1])
    received = _padded(tokens[order // experts.shape[1]], room, torch.nan)
    counts = counts if expert_token_nums_type else counts.cumsum(0)
    unused = torch.empty(0)
    return received, unused, _padded(order.int(), room, -1), counts, counts.int(), unused.int(), unused


def combine(
    expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, group_ep, ep_world_size, ep_rank_id,
    moe_expert_num, *, x_active_mask=None, global_bs=0, expand_scales=None, tp_send_counts=None, group_tp="",
    tp_world_size=0,
):  # fmt: skip
    """A token that the mask hides has no defined result, so it gets the worst."""
    num_tokens, top_k = expert_ids.shape
    order = assist_info_for_combine[assist_info_for_combine >= 0]
    results = torch.zeros(ep_world_size, global_bs // ep_world_size or num_tokens, top_k, expand_x.shape[1])
    results.flatten(0, 2)[order] = expand_x[: len(order)].float()
    dist.all_reduce(results, group=GROUPS[group_ep])
    mixed = (results[ep_rank_id, :num_tokens] * expert_scales[..., None]).sum(1).to(expand_x.dtype)
    return mixed if x_active_mask is None else torch.where(x_active_mask[:, None], mixed, torch.nan)


def dispatch_ffn_combine(x, weight1, weight2, expert_idx, probs, group, x_active_mask, out):
    """vllm-ascend's own operator for `enable_fused_mc2`, which takes any number of tokens on each rank."""
    ranks = GROUPS[group]
    most = int(_of_all_ranks(torch.tensor([len(x)]), ranks).max())
    layout = group, ranks.size(), ranks.rank(), ranks.size() * len(weight1[0])
    options = {"x_active_mask": x_active_mask, "global_bs": most * ranks.size()}
    rows, _, order, counts, *_ = dispatch(x, expert_idx, *layout, **options)
    groups = {"group_list": counts, "split_item": 2, "group_type": 0, "group_list_type": 1}
    gate, up = grouped_matmul([rows], weight1, **groups)[0].chunk(2, -1)
    (rows,) = grouped_matmul([F.silu(gate) * up], weight2, **groups)
    out.copy_(combine(rows, expert_idx, order, counts, probs, *layout, **options))


KERNELS = {
    "_npu_format_cast": lambda x, acl_format: x,  # the shared expert asks for the format that its input has
    "npu_moe_gating_top_k": gating,
    "npu_moe_init_routing_v2": sort_by_expert,
    "npu_grouped_matmul": grouped_matmul,
    "npu_moe_token_permute": sort,
    "npu_moe_token_unpermute": unsort,
    "npu_moe_distribute_dispatch_v2": dispatch,
    "npu_moe_distribute_combine_v2": combine,
}
