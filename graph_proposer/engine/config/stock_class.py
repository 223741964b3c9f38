"""For some checkpoints, such as MTP with several modules, stock picks another config class than its method's.

vLLM skips that choice under a method of ours. It has to be made all the same, because the class tells the scheduler
what such a draft needs, and names the speculator that can serve it.
"""

from copy import copy
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    DraftModelSpeculatorConfig,
    get_method_config_class,
    get_speculator_config_class,
)

from graph_proposer.engine.head_steps import head_steps_of
from graph_proposer.engine.patches import Patch
from graph_proposer.serving.options import Options

SPECULATOR = "graph_proposer.engine.speculator.GraphSpeculator"


def stock_config_class(spec: Any) -> Any:
    """The class that this SpeculativeConfig would get without our prefix."""
    unprefixed = copy(spec)
    unprefixed.custom_method = None
    return get_speculator_config_class(unprefixed)


def other_stock_class(spec: Any) -> Any:
    """The same class, or None if it is the one that our method extends."""
    stock = stock_config_class(spec)
    return None if issubclass(get_method_config_class(spec), stock) else stock


class FollowsStock(DraftModelSpeculatorConfig):
    """Behaves as the class that stock would pick, but names our speculator."""

    speculator_class = SPECULATOR
    # vLLM asks the class, while the answer depends on the draft. So `apply_options` does the refusing.
    supported_options = frozenset(Patch.METHOD_OPTIONS.get())

    def __new__(cls, spec: Any) -> Any:
        config = super().__new__(cls) if (other := other_stock_class(spec)) is None else other(spec)
        config.speculator_class = SPECULATOR
        if Options.parse(spec.speculator_options).lookup:  # it reads all tokens each step, so keep them on the device
            config.prefer_dense_token_history = True
        return config

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        stock = stock_config_class(spec)
        for option in sorted(cls.supported_options - stock.supported_options - {"speculator_options"}):
            if getattr(spec, option) is not None:
                raise ValueError(f"{option} is not supported with speculative method {spec.custom_method!r}.")
        k = spec.num_speculative_tokens
        if stock.projects_context_kv:  # stock may hold a block's length to the checkpoint
            spec.num_speculative_tokens = head_steps_of(spec)
        stock.apply_options(spec)
        spec.num_speculative_tokens = k
