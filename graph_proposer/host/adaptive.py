"""Gives vLLM's adaptive verification the costs of a step, which vLLM would time with a device's events."""

from statistics import median
from typing import Any

import numpy as np
import torch

from graph_proposer.host import clock

_REPEATS = 3
_MOST_TOKENS = 128  # that are timed. A CPU is bound by arithmetic well before that, so its cost then grows in a line


@torch.inference_mode()
def time_steps(runner: Any) -> None:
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
