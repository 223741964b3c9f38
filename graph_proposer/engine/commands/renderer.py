"""Builds vLLM's renderer of requests as the API server does, on each supported release."""

from argparse import Namespace
from typing import Any

from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.online_renderer import OnlineRenderer


def online_renderer(renderer: Any, config: Any, flags: Namespace) -> Any:
    """`renderer` is the model's own, `config` the server's VllmConfig and `flags` those of `vllm serve`."""
    chat_settings = {
        "chat_template": load_chat_template(flags.chat_template),
        "chat_template_content_format": flags.chat_template_content_format,
        "trust_request_chat_template": flags.trust_request_chat_template,
        "default_chat_template_kwargs": resolve_default_chat_template_kwargs(
            flags, tokenizer_mode=config.model_config.tokenizer_mode
        ),
        "reasoning_effort_map": flags.reasoning_effort_map,
    }
    if hasattr(renderer, "set_chat_template_config"):  # vLLM 0.36 moved these settings to the model's renderer
        from vllm.renderers.types import ChatTemplateConfig, MultiModalRequestPolicy

        renderer.set_chat_template_config(ChatTemplateConfig(**chat_settings))
        renderer.set_mm_request_policy(MultiModalRequestPolicy(trust_request_mm_kwargs=flags.trust_request_mm_kwargs))
        settings = {"enable_prompt_token_ids": flags.enable_prompt_token_ids}
    else:
        settings = chat_settings | {"trust_request_mm_kwargs": flags.trust_request_mm_kwargs}
    return OnlineRenderer(
        config.model_config,
        renderer,
        request_logger=None,
        enable_auto_tools=flags.enable_auto_tool_choice,
        exclude_tools_when_tool_choice_none=flags.exclude_tools_when_tool_choice_none,
        tool_parser=flags.tool_call_parser,
        tool_strict_level=flags.tool_strict_level,
        reasoning_parser=config.structured_outputs_config.reasoning_parser,
        **settings,
    )
