"""Expert and data parallelism inside vllm-ascend's engine, with each rank in a process of its own."""

import asyncio
import os
import pickle
from functools import partial, wraps
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, forward_context
from vllm.distributed import get_dp_group

from tests.ascend.support import expert_kernels, stand_in
from tests.ascend.support.no_device import HAS_NPU
from tests.ascend.support.recorder import Recorder


def create_llm(settings):
    """Returns vLLM's LLM, or for several data-parallel ranks an object with the same methods."""
    is_data_parallel = settings.get("data_parallel_size", 1) > 1
    if not HAS_NPU and (is_data_parallel or settings.get("tensor_parallel_size", 1) > 1):
        _keep_token_counts_on_the_host()
        _stand_in_for_hccl()
    return DataParallelLLM(settings) if is_data_parallel else LLM(**settings)


def _unseen(function):
    @wraps(function)
    def on_the_host(*args):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return function(*args)

    return on_the_host


def _keep_token_counts_on_the_host():
    """Each rank's number of tokens is in a host tensor, which here would look like the device's. An array does not."""
    make, shares = forward_context.DPMetadata.make, forward_context._compute_sp_num_tokens
    forward_context.DPMetadata.make = _unseen(lambda config, own, counts: make(config, own, counts.numpy()))
    forward_context._compute_sp_num_tokens = _unseen(lambda counts, *args: shares(torch.from_numpy(counts), *args))


def _stand_in_for_hccl():
    backend_of, new_empty, histc = dist.ProcessGroup._get_backend, torch.Tensor.new_empty, torch.histc

    def backend(group, device):
        if device.type != "npu":
            return backend_of(group, device)
        expert_kernels.GROUPS[group.group_name] = group
        return SimpleNamespace(get_hccl_comm_name=lambda rank: group.group_name)

    def fused(*, x, weight1, weight2, expert_idx, probs, group, x_active_mask, out, **_):
        arguments = x, weight1, weight2, expert_idx, probs, group, x_active_mask, out
        stand_in.launch_unseen("dispatch_ffn_combine", partial(expert_kernels.dispatch_ffn_combine, *arguments))

    def reduce_scatter(*args, _real=dist.reduce_scatter_tensor, **kwargs):
        """gloo copies the result on the host's thread, and a graph would keep that copy's stale source."""
        stand_in.launch_unseen("collective", partial(_real, *args, **kwargs))

    dist.ProcessGroup._get_backend = backend
    dist.reduce_scatter_tensor = reduce_scatter
    torch.ops._C_ascend.dispatch_ffn_combine = fused
    # All-to-all names the device by its index, and counts integers.
    torch.Tensor.new_empty = lambda x, *args, device=None, **kwargs: new_empty(x, *args, **kwargs)
    torch.histc = lambda x, **kwargs: histc(x.float(), **kwargs).to(x.dtype)


class DataParallelRecorder(Recorder):
    def start_recording(self, *args):
        """An idle rank's steps are only counted."""
        super().start_recording(*args)
        speculator, self.idle_steps = self.model_runner.speculator, 0
        recording = speculator.propose

        def propose(*args, **kwargs):
            if not kwargs.get("dummy_run"):
                return recording(*args, **kwargs)
            self.idle_steps += 1
            return type(speculator).propose(speculator, *args, **kwargs)

        speculator.propose = propose

    def call(self, function, *args):
        return resolve_name(function)(self, *args)

    def recording(self):
        return pickle.dumps(pickle.loads(super().recording()) | {"idle_steps": self.idle_steps})

    def shortfalls(self, texts):
        """The draft's experts may be spread over all ranks, so each runs the module on the steps of all."""
        group = get_dp_group()
        steps = [None] * group.world_size
        dist.all_gather_object(steps, self.steps, group=group.cpu_group)
        with mock.patch.object(self, "steps", [step for of_rank in steps for step in of_rank]):
            return super().shortfalls(texts)


class DataParallelLLM:
    """Requests go to the ranks in turn. A rank that has finished its own is idle while the others go on."""

    def __init__(self, settings):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        arguments = AsyncEngineArgs(**settings | {"worker_extension_cls": f"{__name__}.DataParallelRecorder"})
        self._num_ranks = arguments.data_parallel_size
        self._runner, self._served = asyncio.Runner(), 0
        self._engine = self._in_the_loop(partial(AsyncLLMEngine.from_engine_args, arguments))
        self.llm_engine = SimpleNamespace(engine_core=self)

    def generate(self, prompts, params, use_tqdm=False):
        async def answer(index, prompt, sampling):
            name, rank = str(self._served + index), index % self._num_ranks
            *_, last = [each async for each in self._engine.generate(prompt, sampling, name, data_parallel_rank=rank)]
            return last

        async def answer_all():
            outputs = await asyncio.gather(*map(answer, range(len(prompts)), prompts, params))
            await self._engine.wait_for_requests_to_drain()  # a busy rank would take a call between two steps
            return outputs

        outputs = self._runner.run(answer_all())
        self._served += len(prompts)
        return outputs

    def collective_rpc(self, method, args=(), kwargs=None):
        """Returns the result of every worker, in the order of their data-parallel ranks."""
        if callable(method):  # only a name can be sent to another engine's process
            method, args = "call", (f"{method.__module__}:{method.__name__}", *args)
        call = self._engine.engine_core.call_utility_all_async("collective_rpc", method, None, args, kwargs)
        return [result for of_rank in self._runner.run(call) for result in of_rank]

    def shutdown(self):
        with self._runner:
            self._in_the_loop(self._engine.shutdown)

    def _in_the_loop(self, function):
        """The engine's sockets belong to the loop that opened them."""

        async def call():
            return function()

        return self._runner.run(call())
