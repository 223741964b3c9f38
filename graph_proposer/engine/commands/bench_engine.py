"""An engine that `bench` can stop in the middle of a step, to repeat that step's `propose` with either speculator."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors.torch import load
from torch import Tensor
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

from graph_proposer.engine.patches import Patch
from graph_proposer.engine.speculator import GraphSpeculator
from graph_proposer.errors import naming_failure
from graph_proposer.families import PREFIX
from graph_proposer.serving.states import Drafting, HandedOver

T = TypeVar("T")
CPU_CACHE_BYTES = 4 << 30  # unless VLLM_CPU_KVCACHE_SPACE is set. By default, that backend takes most of the memory


class Models(NamedTuple):
    target: str
    head: str
    method: str  # stock's name for it
    target_has_weights: bool = True  # if not, vLLM makes up random ones


class Workload(NamedTuple):
    num_reqs: int
    prompt_len: int
    is_prefill: bool = False  # whether the step to stop in is the prompts' own, and not the first that decodes


class HeldStep(NamedTuple):
    """Both speculators' `propose`, on the arguments that the engine passed."""

    ours: Callable[[], object]
    stock: Callable[[], object]
    reset: Callable[[], None]  # to call before each of them, since stock overwrites some of the arguments


class BenchEngine:
    def __init__(
        self,
        models: Models,
        options: Mapping[str, object],
        *,
        dtype: str,
        k: int,
        batch_sizes: Sequence[int],
        max_model_len: int,
        max_num_batched_tokens: int,
    ) -> None:
        """`options` are the speculator_options."""
        speculative = {
            "method": PREFIX + models.method,
            "model": models.head,
            "num_speculative_tokens": k,
            "speculator_options": options,
        }
        if not models.target_has_weights:
            speculative["draft_load_config"] = {"load_format": "safetensors"}
        graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": batch_sizes}
        with naming_failure("The engine did not start"), ExitStack() as stack:
            on_cpu = {}
            if current_platform.is_cpu():
                stack.enter_context(compiling_only_the_draft())
                on_cpu = {"kv_cache_memory_bytes": CPU_CACHE_BYTES, "kernel_config": {"enable_jit_warmup": False}}
            self._llm = LLM(
                models.target,
                load_format="auto" if models.target_has_weights else "dummy",
                dtype=dtype,
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                max_model_len=max_model_len,
                max_num_seqs=max(batch_sizes),
                max_num_batched_tokens=max_num_batched_tokens,
                compilation_config=graphs,
                speculative_config=speculative,
                **on_cpu,
            )
        (self._runner,) = self._llm.collective_rpc(lambda worker: worker.model_runner)
        self._speculator: GraphSpeculator = self._runner.speculator
        self.device: torch.device = self._speculator.device
        self.platform_name = type(current_platform).__name__
        self.start_up_seconds = self._speculator.proposer.status.start_up_seconds

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    @property
    def state(self) -> Drafting:
        state = self._speculator.proposer.lifecycle.state
        if not isinstance(state, Drafting):
            reason = state.reason if isinstance(state, HandedOver) else "an engine that captures no graphs"
            raise ValueError(f"There is nothing to compare: the round does not serve {reason}.")
        return state

    @torch.inference_mode()
    def capture_stock(self) -> None:
        """Gives stock its graphs. A server captures them only if it may leave some steps to stock."""
        graphs = self._speculator.stock.graphs
        if not graphs.buckets:
            platform = self._speculator.platform
            with naming_failure("Stock's graphs cannot be captured"), self._runner.draft_context(), platform.drafting():
                graphs.capture()

    def hold(self, workload: Workload, work: Callable[[HeldStep], T]) -> T:
        """Runs the workload, and returns what `work` returns when it is called in the middle of the wanted step."""
        results: list[T] = []

        def propose(ours: Callable[..., Tensor], batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            if not results and batch.num_reqs == workload.num_reqs and batch.has_prefill == workload.is_prefill:
                _, slot_mappings, *_ = args
                step = HeldStep(
                    ours=partial(ours, batch, *args, **kwargs),
                    stock=partial(self._speculator.stock.own_propose, batch, *args, **kwargs),
                    reset=_restorer(list(slot_mappings.values())),
                )
                # What is timed is a server that is past its first steps, which stock drafts to check our round.
                self._speculator.proposer.setup.live_check.series = None
                results.append(work(step))
            return ours(batch, *args, **kwargs)

        vocabulary = range(self._speculator.vocab_size)
        tokens = [random.Random(row).choices(vocabulary, k=workload.prompt_len) for row in range(workload.num_reqs)]
        max_tokens = 2 * self._speculator.num_speculative_steps + 3
        sampling = SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens)
        with Patch.PROPOSE.wrapping(propose, self._speculator):
            self._llm.generate([{"prompt_token_ids": each} for each in tokens], sampling, use_tqdm=False)
        if not results:
            raise ValueError(
                f"The engine never ran {workload.num_reqs} requests of {workload.prompt_len} tokens at once. "
                "Try fewer or shorter."
            )
        return results[0]

    def weight_loader(self) -> Callable[[], object]:
        """Returns a function that has vLLM load the draft's weights again.

        They start on the device, as a transport leaves them, so that no disk or bus slows the load and flatters us.
        """
        file = Path(self._speculator.draft_model_config.model, "model.safetensors")
        weights = [(name, tensor.to(self.device)) for name, tensor in load(file.read_bytes()).items()]
        return partial(self._speculator.model.load_weights, weights)


def compiling_only_the_draft() -> AbstractContextManager[None]:
    """For an engine that starts on vLLM's CPU backend, where compiling the target takes minutes."""
    return Patch.CPU_COMPILE.wrapping(_warm_up_with_an_eager_target)


def _warm_up_with_an_eager_target(warm_up: Callable[[Any], None], runner: Any) -> None:
    for module in runner.model.modules():
        if hasattr(module, "do_not_compile"):
            module.do_not_compile = True
    warm_up(runner)


def _restorer(tensors: list[Tensor]) -> Callable[[], None]:
    """Returns a function that gives the tensors their present values again."""
    copies = [tensor.clone() for tensor in tensors]

    def restore() -> None:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)

    return restore
