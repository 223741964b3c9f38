"""Turns requests into the engine's prompts and sampling settings, with the code that vLLM's API server runs."""

import argparse
import asyncio
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import ChatTemplateResolutionError
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import renderer_from_config
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine.input_processor import InputProcessor

from graph_proposer.cli.records.messages import JsonObject, text_of
from graph_proposer.cli.records.shapes import Endpoint, Request
from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.errors import cause, naming_failure

# These say where a request goes and how its answers are delivered. `tune` takes one answer, from its own engine.
_DELIVERY = (
    "model", "n", "stream", "stream_options", "stream_interval", "priority", "kv_transfer_params", "ec_transfer_params",
)  # fmt: skip


@dataclass(frozen=True)
class Prompt:
    """A request as the server hands it to its engine."""

    engine_input: JsonObject  # vLLM's EngineInput: the tokens, with any images already processed
    params: Any  # vLLM's SamplingParams
    num_tokens: int
    temperature: float
    has_grammar: bool


@dataclass(frozen=True)
class Rules:
    """What the command's own arguments say about each request."""

    max_prompt_tokens: int
    max_answer_tokens: int
    temperature: float | None  # for a request that sets none
    raw: bool  # leave out the chat template


def render(sample: Sample, server: Any, flags: argparse.Namespace, rules: Rules) -> tuple[list[Prompt], list[str]]:
    """Returns the prompts of the requests that the server would take, and notes for the operator.

    The others join the sample's `left_out`.
    """
    with naming_failure("vLLM cannot build prompts with these flags"):
        frontend = _Frontend(server, flags, rules)

    async def render_all() -> list[Prompt]:
        prompts: list[Prompt] = []
        for place, request in sample.requests:
            try:
                prompts += await frontend.prompts(request)
            except ValidationError as error:  # its own message quotes the request
                first = error.errors()[0]
                name = first["loc"][0] if first["loc"] else "fields"
                sample.left_out.add(place, f"the server refuses its {name} ({first['msg']})")
            except Exception as error:  # a template may raise anything
                sample.left_out.add(place, cause(error))
        return prompts

    try:
        prompts = asyncio.run(render_all())
    finally:
        frontend.shut_down()
    if not prompts:
        raise ValueError(f"The model takes none of the prompts. {sample.left_out}")
    notes = ["The model has no chat template, so the prompts went in as they are."] if frontend.lacks_template else []
    return prompts, notes


class _Frontend:
    def __init__(self, server: Any, flags: argparse.Namespace, rules: Rules) -> None:
        self._model_config = server.model_config
        self._rules = rules
        self.lacks_template = False
        self._defaults = dict(server.model_config.get_diff_sampling_param())
        if rules.temperature is not None:
            self._defaults["temperature"] = rules.temperature
        if flags.tool_parser_plugin:
            ToolParserManager.import_tool_parser(flags.tool_parser_plugin)
        if flags.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(flags.reasoning_parser_plugin)
        self._renderer = renderer_from_config(server)
        self._input_processor = InputProcessor(server, self._renderer)
        self._online = OnlineRenderer(
            server.model_config,
            self._renderer,
            request_logger=None,
            chat_template=load_chat_template(flags.chat_template),
            chat_template_content_format=flags.chat_template_content_format,
            trust_request_chat_template=flags.trust_request_chat_template,
            trust_request_mm_kwargs=flags.trust_request_mm_kwargs,
            enable_auto_tools=flags.enable_auto_tool_choice,
            exclude_tools_when_tool_choice_none=flags.exclude_tools_when_tool_choice_none,
            tool_parser=flags.tool_call_parser,
            tool_strict_level=flags.tool_strict_level,
            reasoning_parser=server.structured_outputs_config.reasoning_parser,
            default_chat_template_kwargs=resolve_default_chat_template_kwargs(
                flags, tokenizer_mode=server.model_config.tokenizer_mode
            ),
            reasoning_effort_map=flags.reasoning_effort_map,
        )

    def shut_down(self) -> None:
        self._renderer.shutdown()

    async def prompts(self, request: Request) -> list[Prompt]:
        """Returns one prompt, or several for a completion request that has several."""
        body = {name: deepcopy(value) for name, value in request.body.items() if name not in _DELIVERY}
        if request.endpoint is Endpoint.COMPLETIONS:
            return await self._completion(CompletionRequest(**body))
        if not (self._rules.raw or self.lacks_template):
            try:
                return await (self._chat(body) if request.endpoint is Endpoint.CHAT else self._response(body))
            except ChatTemplateResolutionError:
                self.lacks_template = True
                return await self.prompts(request)
        return await self._completion(_without_template(body))

    # This renderer is not the engine's, so each prompt must carry its images itself: `skip_mm_cache`.

    async def _chat(self, body: JsonObject) -> list[Prompt]:
        request = ChatCompletionRequest(**body)
        _, engine_inputs = _unless_refused(await self._online.render_chat(request, skip_mm_cache=True))
        max_tokens = request.max_completion_tokens or request.max_tokens
        return [self._prompt(request, each, max_tokens) for each in engine_inputs]

    async def _completion(self, request: Any) -> list[Prompt]:
        engine_inputs = _unless_refused(await self._online.render_completion(request, skip_mm_cache=True))
        return [self._prompt(request, each, request.max_tokens) for each in engine_inputs]

    async def _response(self, body: JsonObject) -> list[Prompt]:
        request = ResponsesRequest(**body)
        if request.previous_response_id:
            raise ValueError("it goes on from a response that only the server has")
        rendered = _unless_refused(await self._online.render_responses(request, skip_mm_cache=True))
        return [self._prompt(request, rendered.engine_input, request.max_output_tokens)]

    def _prompt(self, request: Any, engine_input: JsonObject, max_tokens: int | None) -> Prompt:
        if getattr(request, "use_beam_search", False):  # the Responses API has no such field
            raise ValueError("it asks for a beam search")
        num_tokens = extract_prompt_len(self._model_config, engine_input)
        if num_tokens > self._rules.max_prompt_tokens:
            room = max(self._rules.max_prompt_tokens, 0)
            raise ValueError(f"it has more than the {room} tokens that --max-model-len leaves room for")
        limits = self._rules.max_answer_tokens, self._model_config.override_generation_config.get("max_new_tokens")
        limit = min(filter(None, limits))
        max_tokens = get_max_tokens(self._model_config.max_model_len, max_tokens, num_tokens, self._defaults, limit)
        params = request.to_sampling_params(max_tokens, self._defaults)
        # The engine makes further checks as a request comes in. By then a refusal would end the whole run.
        self._input_processor.process_inputs("check", engine_input, deepcopy(params), supported_tasks=("generate",))
        return Prompt(engine_input, params, num_tokens, params.temperature, params.structured_outputs is not None)


def _unless_refused(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise ValueError(result.error.message)
    return result


def _without_template(body: JsonObject) -> Any:
    """Returns the CompletionRequest with the text of a chat, or of a request of the Responses API."""
    messages = body.pop("messages", None) or [{"content": body.pop(name, None)} for name in ("instructions", "input")]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if body.get("tools") or not all(map(text_of, parts)):
        raise ValueError("its tools or media need a chat template")
    max_tokens = body.get("max_completion_tokens") or body.get("max_output_tokens") or body.get("max_tokens")
    request = CompletionRequest(**body | {"prompt": text_of(messages), "max_tokens": max_tokens})
    if max_tokens is None:
        request.max_tokens = None  # a chat's answer does not end at a completion's default of 16 tokens
    return request
