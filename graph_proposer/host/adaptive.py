"""What vLLM's adaptive verification needs from a device: events that time a step, and a kernel that ranks drafts."""

from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from graph_proposer.host import clock

_REPEATS = 3
_MOST_TOKENS = 128  # that are timed. A CPU is bound by arithmetic well before that, so its cost then grows in a line


def install() -> None:
    GPUModelRunner.profile_adaptive_verification = _time_steps
    adaptive_verification.assign_draft_token_budget = admit_likeliest


def admit_likeliest(confidences: Tensor, slots: Tensor, capacities: Tensor, budget: int, scratch: Tensor) -> None:
    """Lowers `capacities` [num_reqs] to each request's share of the `budget` drafts most likely to be accepted."""
    k = confidences.shape[1]
    survival = confidences[slots].cumprod(1).where(torch.arange(k) < capacities[:, None], -1)
    admitted = survival.flatten().argsort(descending=True, stable=True)[:budget]
    capacities.copy_((admitted // k).bincount(minlength=len(slots)))


@torch.inference_mode()
def _time_steps(runner: Any) -> None:
    """Each timing holds a whole dummy step, so the draft needs no curve of its own."""
    most = min(_MOST_TOKENS, runner.max_num_tokens, runner.max_num_reqs * runner.decode_query_len)
    sizes = sorted({max(1, most >> halvings) for halvings in range(most.bit_length())})
    costs = [median(_milliseconds(runner, size) for _ in range(_REPEATS)) for size in sizes]
    every_size = range(1, most + 1)  # vLLM would take a size between two points for padded to the larger
    verify_curve = list(zip(every_size, np.interp(every_size, sizes, costs).tolist(), strict=True))
    runner.adaptive_verification.set_cost_curves(draft_curve=[(1, 0.0)], verify_curve=verify_curve)


def _milliseconds(runner: Any, num_tokens: int) -> float:
    start = clock.now()
    runner._dummy_run(num_tokens, skip_eplb=True)
    return 1e3 * (clock.now() - start)
