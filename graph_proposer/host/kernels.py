"""Makes vLLM's sampling kernels work in Triton's interpreter, and run faster there."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from triton.runtime import interpreter
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import acceptance_estimator, rejection_sampler_utils as rejection
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash

from graph_proposer.host import clock


class WholeRow:
    """Launches a kernel whose grid is (rows, vocabulary blocks) with one large block for each row.

    The interpreter's time grows with the number of blocks, and hardly with their size. Some of the kernel's arguments
    are outputs with an entry for each block. `neutral` maps their positions to the value that the skipped blocks get.
    """

    def __init__(self, kernel: Any, neutral: dict[int, float]) -> None:
        self._kernel = kernel
        self._neutral = neutral

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        def launch(*args: Any, BLOCK_SIZE: int, **kwargs: Any) -> None:
            for position, value in self._neutral.items():
                args[position].fill_(value)
            num_rows, num_blocks = grid
            self._kernel[num_rows, 1](*args, BLOCK_SIZE=BLOCK_SIZE * next_power_of_2(num_blocks), **kwargs)

        return launch


def _set_up_once_a_launch() -> None:
    """Has the interpreter rebind triton.language once for each module in a launch.

    By default it does so on each call of a helper function, which takes most of a kernel's time.
    """
    function_class = interpreter.InterpretedFunction
    launch = function_class.run
    call = function_class.__call__
    modules_done: set[str] = set()

    @clock.emulating()
    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        modules_done.clear()  # the end of a launch undoes the rebinding
        return launch(function, *args, **kwargs)

    def call_helper(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in modules_done:
            return function.rewrite()(*args, **kwargs)
        modules_done.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    function_class.run = run
    function_class.__call__ = call_helper


@cache  # a process may start several engines
def install() -> None:
    if isinstance(triton.language.cdiv, triton.JITFunction):
        raise RuntimeError("Triton was imported before the host platform was set up. Export TRITON_INTERPRET=1.")
    _set_up_once_a_launch()
    topk_topp_sampler.HAS_TRITON = False  # that kernel crashes the interpreter
    rejection.tldevice.log1p = lambda x: triton.language.log(1 + x)  # the interpreter has no libdevice
    dflash._NUM_PAD_PROGRAMS = 1  # a device runs 32 programs at once, and the interpreter one after the other
    best = {0: 0, 2: -torch.inf}  # a block's best token and its score
    softmax_terms = {4: 0, 6: -torch.inf, 8: 0}  # the target's sum of exponentials, and the draft's maximum and sum
    kernels = [
        (acceptance_estimator, "_local_max_sumexp_kernel", {0: -torch.inf, 2: 0}),
        (gumbel, "_gumbel_sample_kernel", best),
        (rejection, "_resample_kernel", best),
        (rejection, "_compute_local_logits_stats_kernel", best | softmax_terms),
    ]
    register_kernels(
        {f"{module.__name__}.{name}": WholeRow(getattr(module, name), neutral) for module, name, neutral in kernels}
    )
