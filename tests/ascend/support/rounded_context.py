"""vllm-ascend's draft module on a whole text, with the context rounded as an MXFP8 cache and its operator round it."""

import torch

from tests.ascend.support.quantized_kernels import FP8, NUMBER_OF_FP8, dynamic_mx_quant, powers
from tests.support.whole_text import WholeText


def _in_mxfp8(x):
    elements, exponents = dynamic_mx_quant(x, dst_type=NUMBER_OF_FP8)
    return elements.float() * powers(exponents).flatten(-2).repeat_interleave(32, -1)


class RoundedContext(WholeText):
    """For a draft of one layer, in which only the last position's attention bears on the draft."""

    context = 0  # how many positions the round reads from the cache

    def attend(self, layer, query, keys, values):
        attention, cached = self.attentions[layer], torch.arange(len(keys)) < self.context
        scales = powers(attention.v_cache_scale).view(values.shape[1:])
        stored = (values / scales).clamp(-448, 448).to(FP8).float() * scales
        values = torch.where(cached[:, None, None], stored, values.float())

        def scores_of(query, keys):
            grouped = query.float().unflatten(0, (keys.shape[1], -1))
            return torch.einsum("hgd,shd->hgs", grouped, keys.float()) * attention.impl.scale

        scores = torch.where(cached, scores_of(_in_mxfp8(query[-1]), _in_mxfp8(keys)), scores_of(query[-1], keys))
        weights = scores.softmax(-1)
        if self.context:
            largest = weights[..., : self.context].amax(-1, keepdim=True)
            weights = torch.where(cached, (weights / largest).to(FP8).float() * largest, weights)
        return torch.einsum("hgs,shd->hgd", weights, values).flatten(0, 1).expand_as(query).to(query)
