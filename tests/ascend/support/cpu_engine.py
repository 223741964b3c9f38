"""What vllm-ascend needs, beyond the CPU kernels and the stand-in, to import and run with no device."""

import gc
import sys
from functools import partial, wraps
from importlib import import_module
from types import ModuleType

import torch
import torch_npu
import triton.language as tl
from torch.utils._device import _device_constructors
from triton.language.semantic import TritonSemantic

from tests.ascend.support import launches, stand_in

_SLOW_IMPORTS = (
    *("vllm.entrypoints.llm", "vllm_ascend.patch.worker", "vllm_ascend.worker.worker"),
    *("vllm_ascend.worker.v2.model_runner", "vllm_ascend.models.qwen4_exp.qsa", "tests.ascend.support.worker"),
)


def _absent(*args, **kwargs):
    raise NotImplementedError("this needs CANN or triton-ascend")


class _AbsentModule(ModuleType):
    """Imported by models and features that these tests do not use. Calling anything in it raises."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _absent


class Event:
    """CPU operators finish as they are issued, so there is never anything to wait for."""

    def __init__(self, *args, **kwargs):
        self.record = self.wait = lambda stream=None: None
        self.synchronize, self.query = stand_in.synchronize, lambda: True


def _on_cpu(factory):
    @wraps(factory)
    def create(*args, pin_memory=False, **kwargs):
        device = kwargs.get("device")
        if is_npu := device == 0 or str(device).startswith("npu"):
            kwargs["device"] = "cpu"
        tensor = factory(*args, **kwargs)
        # vLLM names the host by a string, and the worker's device by a torch.device.
        if (is_npu or isinstance(device, torch.device)) and type(tensor) is torch.Tensor:
            launches.put_on_device(tensor)
        return tensor

    return create


def _build_for(chip):
    """vllm-ascend learns of its chip from a module that its build writes."""
    module = sys.modules["vllm_ascend._build_info"] = ModuleType("vllm_ascend._build_info")
    module.__device_type__ = {"950": "A5", "310P": "_310P"}.get(chip, chip)


def prepare(chip):
    _build_for(chip)
    gc.disable()  # imports make many objects and little garbage
    for name in ("acl", "acl.rt", "fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
        sys.modules[name] = _AbsentModule(name)
    sys.modules["vllm.cumem_allocator"] = None  # needs CUDA, and vLLM on Ascend is built without it
    tl.insert_slice = tl.extract_slice = tl.get_element = _absent
    # The torchvision that pip offers is built for CUDA. Beside a CPU torch its import fails on these two alone.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    _device_constructors()  # torch lists these functions once, and `with torch.device(...)` needs the originals there
    for name in ("empty", "zeros", "ones", "full", "tensor", "arange", "rand", "empty_like", "zeros_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))

    # A router's matmul into float32, which torch has for accelerators only.
    torch.library.impl("aten::mm.dtype", "CPU", lambda x, weight, dtype: x.to(dtype) @ weight.to(dtype))

    torch.Tensor.pin_memory = lambda self: self
    torch.Tensor.record_stream = lambda self, stream: None
    torch.Event = torch_npu.npu.Event = Event
    torch.Stream = stand_in.Stream
    torch.accelerator.synchronize = stand_in.synchronize
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = stand_in.empty_cache
    torch.accelerator.get_memory_info = stand_in.mem_get_info
    torch.accelerator.current_stream = torch_npu.npu.default_stream = stand_in.current_stream
    torch.accelerator.set_stream = torch_npu.npu.set_stream = partial(setattr, stand_in.state, "stream")
    torch_npu.npu.set_device = torch_npu.npu.reset_peak_memory_stats = lambda device=None: None
    torch_npu.npu.max_memory_allocated = torch_npu.npu.memory_allocated = lambda device=None: 0
    stand_in.Stream.wait_event = lambda self, event: None
    stand_in.Stream.record_event = lambda self, event=None: event or Event()
    tl.debug_barrier = lambda: None
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *args: None  # a device checks only in debug builds

    from vllm.utils import torch_utils

    register = torch_utils.direct_register_custom_op
    torch_utils.direct_register_custom_op = lambda *args, **kwargs: register(*args, **kwargs | {"dispatch_key": "CPU"})

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a child would have none of this

    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    SpinCondition.__init__.__defaults__ = (0,)  # a rank that spins as it waits takes the core from one that works

    from vllm.platforms import current_platform

    from graph_proposer.host import kernels

    # The interpreter cannot run triton-ascend's sampling kernels, so vLLM's own stay.
    type(current_platform).register_triton_kernel_overrides = staticmethod(kernels.install)

    from vllm.plugins import load_general_plugins

    # The slow imports, once for all the engines that fork from here.
    load_general_plugins()
    current_platform.pre_register_and_update()
    for name in _SLOW_IMPORTS:
        import_module(name)
    kernels.install()
    # Seconds an engine, since it sets the level of every logger in turn.
    import_module("vllm_ascend.logger").apply_ascend_log_level = lambda *args, **kwargs: None
    # vLLM collects garbage many times as it starts, and would thaw all this first.
    gc.freeze()
    gc.unfreeze = lambda: None
    gc.enable()
