"""Ascend's two compilers: a static GE graph, or npugraph_ex, which fuses operators and then captures an ACL graph."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

import torch
import torch_npu
from torch import Tensor

from graph_proposer.capture.acl_attention import ATTENTION, attention_lengths
from graph_proposer.capture.backend import Backend, BuffersT, Function, HostLengths, Outputs, Replay
from graph_proposer.capture.torchair_trace import Trace, trace


class TorchairBackend(Backend):
    """Create it before anything compiles with npugraph_ex: torchair cannot set itself up after that."""

    def __init__(self, mode: str = "ge", cache_dir: Path | None = None) -> None:
        if mode not in ("ge", "npugraph_ex"):
            raise ValueError(f"torchair has no mode {mode!r}. Use ge or npugraph_ex.")
        self._is_ge = mode == "ge"
        self._cache_dir = cache_dir or Path.home() / ".cache" / "graph-proposer" / "torchair"
        self._package = import_module("torchair" if self._is_ge else "npugraph_ex")  # torch_npu ships both
        self.config = self._package.CompilerConfig()
        if self._is_ge:
            self.config.experimental_config.tiling_schedule_optimize = True  # or the host schedules each attention
            self._package.get_npu_backend(compiler_config=self.config)
            import_module("torchair.ops._npu_fused_infer_attention_score")  # otherwise defined at its first call
        else:
            self.config.clone_input = False  # the cache is an input

    def capture(self, function: Function[BuffersT], buffers: BuffersT, host_lengths: HostLengths) -> Replay:
        # GE has an attention operator of its own, which reads its lengths from the device.
        attention = torch.ops.air.npu_fused_infer_attention_score.default if self._is_ge else ATTENTION.default
        traced = trace(function, buffers, host_lengths, attention)
        compiled = self._compile(traced)
        tensors = traced.tensors
        on_device = tensors[0].new_empty(len(host_lengths), dtype=torch.int64)
        for tensor in (on_device, *tensors):
            torch._dynamo.mark_static(tensor)
            torch._dynamo.mark_static_address(tensor)

        def replay(host_lengths: HostLengths) -> Outputs:
            lengths: list[int] | Tensor = attention_lengths(host_lengths)
            if self._is_ge:
                staged = torch.tensor(lengths, device="cpu", pin_memory=not on_device.is_cpu)
                lengths = on_device.copy_(staged, non_blocking=True)
            return tuple(compiled(lengths, *tensors))

        if not self._is_ge:
            function(buffers, host_lengths)  # npugraph_ex captures with no warm-up of its own
        with torch._functorch.config.patch(
            # The vendor's backends cannot be serialized, and vllm-ascend's worker switches this cache on.
            enable_autograd_cache=False,
            enable_remote_autograd_cache=False,
            # The vendor's out= attention returns its arguments. torch warns of that, or raises if CI is set.
            error_on_custom_op_aliasing=False,
        ):
            replay(host_lengths)  # compiles, or loads from the disk
        return replay

    def _compile(self, traced: Trace) -> Callable[..., Sequence[Tensor]]:
        cann = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/")), torch_npu.npu.utils.get_cann_version()
        folder = self._cache_dir / traced.digest(cann, torch_npu.__version__, torch_npu.npu.get_device_name())
        # npugraph_ex takes the lengths as Python values, and would compile again for each new list if not dynamic.
        options = {"dynamic": False, "ge_cache": True} if self._is_ge else {"dynamic": True}
        compiled: Callable[..., Sequence[Tensor]] = self._package.inference.cache_compile(
            traced.module.forward, config=self.config, cache_dir=str(folder), **options
        )
        return compiled
