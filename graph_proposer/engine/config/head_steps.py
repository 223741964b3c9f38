"""Refuses a `head_steps` that the draft cannot keep, before any weights load."""

from typing import Any

from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import MultiModuleMTPSpeculatorConfig

from graph_proposer.engine.config.stock_class import stock_config_class
from graph_proposer.engine.head_steps import head_steps_of


def check_head_steps(spec: Any) -> None:
    steps, k = head_steps_of(spec), spec.num_speculative_tokens
    if steps > k:
        raise ValueError(f"speculator_options.head_steps is {steps}, and may be at most num_speculative_tokens, {k}.")
    if steps < k and issubclass(stock_config_class(spec), MultiModuleMTPSpeculatorConfig):
        raise ValueError(
            "speculator_options.head_steps must equal num_speculative_tokens for an MTP head of several modules, "
            "since vLLM can mend those modules' caches after only that many rejected drafts. Remove head_steps."
        )
