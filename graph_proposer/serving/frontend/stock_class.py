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

SPECULATOR = "graph_proposer.serving.speculator.GraphSpeculator"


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

    def __new__(cls, spec: Any) -> Any:
        if (other := other_stock_class(spec)) is None:
            return super().__new__(cls)
        config = other(spec)
        config.speculator_class = SPECULATOR
        return config

    @classmethod
    def apply_options(cls, spec: Any) -> None:
        stock_config_class(spec).apply_options(spec)
