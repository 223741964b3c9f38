"""Builds vLLM's module for a draft on the meta device, and leaves nothing of it in this process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode, EPLBConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.model_executor.offloader.base import NoopOffloader
from vllm.utils.torch_utils import set_default_torch_dtype

from graph_proposer.checkpoint.inventory import Settings
from graph_proposer.engine.patches import Patch
from graph_proposer.errors import describe

# Building a layer asks a group only where this rank stands in it. So no process group is needed, and no socket.
_GROUP_OF_ONE = SimpleNamespace(
    world_size=1,
    rank=0,
    local_rank=0,
    rank_in_group=0,
    ranks=[0],
    is_first_rank=True,
    is_last_rank=True,
    device_communicator=None,
    device_group=SimpleNamespace(size=lambda: 1, rank=lambda: 0),
)
_GROUPS = (
    Patch.WORLD_GROUP,
    Patch.TP_GROUP,
    Patch.PP_GROUP,
    Patch.DP_GROUP,
    Patch.EP_GROUP,
    Patch.ETP_GROUP,
    Patch.DCP_GROUP,
    Patch.PCP_GROUP,
)
_ONE_RANK = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "enable_expert_parallel": False,
    "enable_eplb": False,
}


class CannotBuild(Exception):
    """The real load may still succeed, on a device."""


@contextmanager
def draft_on_meta(vllm_config: Any, changes: Settings | None = None) -> Iterator[nn.Module]:
    """Gives the module whole and unquantized, as one rank would have it. `changes` are made to the draft's config.

    A quantized layer or KV cache would need kernels that this process may lack.
    """
    with ExitStack() as stack:
        try:
            model = _build(_config_for_one_rank(vllm_config, changes or {}), stack)
        except Exception as error:  # each of vLLM's classes has its own ways to refuse a config
            raise CannotBuild(describe(error)) from error
        yield model


def _build(vllm_config: Any, stack: ExitStack) -> nn.Module:
    draft = vllm_config.speculative_config.draft_model_config
    model_class, _ = get_model_architecture(draft)  # first, since its import may register layers for good
    for group in _GROUPS:
        stack.enter_context(group.setting(_GROUP_OF_ONE))
    stack.enter_context(Patch.ROTARY_TABLES.setting({}))
    stack.enter_context(Patch.PLATFORM_LAYERS.setting({}))
    stack.enter_context(Patch.OFFLOADER.setting(NoopOffloader()))
    stack.enter_context(Patch.LATENT_ATTENTION.setting(_without_kernels))
    stack.enter_context(Patch.ROUTED_EXPERTS.wrapping(_without_ascends_argument))
    stack.enter_context(set_current_vllm_config(vllm_config))
    with set_default_torch_dtype(draft.dtype), torch.device("meta"):
        if not torch.empty(0).is_meta:  # a whole draft of experts might fill the device
            raise RuntimeError("Another library has replaced torch.empty, which now ignores the default device.")
        model: nn.Module = initialize_model(vllm_config, model_class=model_class, model_config=draft)
    if not all(parameter.is_meta for parameter in model.parameters()):
        raise RuntimeError(f"{model_class.__name__} puts some of its parameters on a device.")
    return model


def _without_ascends_argument(init: Callable[..., None], *args: object, **kwargs: object) -> None:
    kwargs.pop("n_shared_experts", None)
    init(*args, **kwargs)


def _without_kernels(attention: nn.Module, *args: object, prefix: str = "", **kwargs: object) -> None:
    nn.Module.__init__(attention)
    vars(attention)["layer_name"] = prefix


def _config_for_one_rank(vllm_config: Any, changes: Settings) -> Any:
    """Building a module writes to its config, so each part that it may write to is a copy."""
    spec = copy(vllm_config.speculative_config)
    hf_config, hf_text_config = deepcopy((spec.draft_model_config.hf_config, spec.draft_model_config.hf_text_config))
    hf_text_config.update(changes)
    spec.draft_model_config = _changed(
        spec.draft_model_config, hf_config=hf_config, hf_text_config=hf_text_config, quantization=None
    )
    if changes:
        spec.draft_model_config.model_arch_config = spec.draft_model_config.get_model_arch_config()
    return _changed(
        vllm_config,
        speculative_config=spec,
        # A head reads the target's sizes there. A stand-alone draft is built as a model in its own right.
        model_config=vllm_config.model_config if spec.uses_target_hidden_states else spec.draft_model_config,
        quant_config=None,
        lora_config=None,
        cache_config=_changed(vllm_config.cache_config, cache_dtype="auto"),
        attention_config=_changed(vllm_config.attention_config, backend=spec.attention_backend),
        parallel_config=_changed(
            vllm_config.parallel_config, eplb_config=EPLBConfig(num_redundant_experts=0), **_ONE_RANK
        ),
        device_config=_changed(vllm_config.device_config, device=torch.device("meta")),
        compilation_config=CompilationConfig(
            mode=CompilationMode.NONE, cudagraph_mode=CUDAGraphMode.NONE, custom_ops=["none"]
        ),
    )


def _changed(config: Any, **values: object) -> Any:
    """vLLM's own `replace` would validate the config again, and let the platform change it."""
    config = copy(config)
    vars(config).update(values)
    return config
