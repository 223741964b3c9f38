"""Makes vLLM's sampling kernels bearable in Triton's interpreter."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from triton.runtime import interpreter
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as rejection
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash


class WholeRow:
    """Launches a (row, vocabulary block) kernel with one block a row: the interpreter's cost is per block.

    `neutral` maps the position of each per-block output to the value that the skipped blocks get.
    """

    def __init__(self, kernel: Any, neutral: dict[int, float]) -> None:
        self._kernel, self._neutral = kernel, neutral

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        def launch(*args: Any, BLOCK_SIZE: int, **kwargs: Any) -> None:
            for position, value in self._neutral.items():
                args[position].fill_(value)
            self._kernel[grid[0], 1](*args, BLOCK_SIZE=BLOCK_SIZE << (grid[1] - 1).bit_length(), **kwargs)

        return launch


def _set_up_once_a_launch() -> None:
    """The interpreter rebinds all of triton.language on each call of a helper, which is most of a kernel's time."""
    function_class, modules_done = interpreter.InterpretedFunction, set[str]()
    launch, call = function_class.run, function_class.__call__

    def run(function: Any, *args: Any, **kwargs: Any) -> Any:
        modules_done.clear()  # the end of a launch undoes the rebinding
        return launch(function, *args, **kwargs)

    def call_helper(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ in modules_done:
            return function.rewrite()(*args, **kwargs)
        modules_done.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    function_class.run, function_class.__call__ = run, call_helper


@cache  # a process may start several engines
def install() -> None:
    if isinstance(triton.language.cdiv, triton.JITFunction):
        raise RuntimeError("Triton was imported before the host platform was set up. Export TRITON_INTERPRET=1.")
    _set_up_once_a_launch()
    topk_topp_sampler.HAS_TRITON = False  # that kernel crashes the interpreter
    rejection.tldevice.log1p = lambda x: triton.language.log(1 + x)  # the interpreter has no libdevice
    dflash._NUM_PAD_PROGRAMS = 1  # the 32 that share this work on a device would run one after the other
    best = {0: 0, 2: -torch.inf}  # a block's best token and its score
    kernels = [
        (gumbel, "_gumbel_sample_kernel", best),
        (rejection, "_resample_kernel", best),
        (rejection, "_compute_local_logits_stats_kernel", best | {4: 0, 6: -torch.inf, 8: 0}),
    ]
    register_kernels(
        {f"{module.__name__}.{name}": WholeRow(getattr(module, name), neutral) for module, name, neutral in kernels}
    )
