"""Turns requests into the engine's prompts and sampling settings, with the code that vLLM's API server runs."""

from collections.abc import Awaitable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.exceptions import ChatTemplateResolutionError
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import renderer_from_config
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine.input_processor import InputProcessor

from graph_proposer.engine.commands.renderer import online_renderer
from graph_proposer.engine.commands.server import Server

JsonObject = dict[str, Any]


class NoChatTemplate(Exception):
    """The request needs a chat template, and the model has none."""


@dataclass(frozen=True)
class Prompt:
    """A request as the server hands it to its engine."""

    engine_input: JsonObject  # vLLM's EngineInput: the tokens, with any images already processed
    params: SamplingParams
    num_tokens: int
    temperature: float
    has_grammar: bool


class Frontend:
    """Each public method takes the body of a request, and raises if the server would refuse that request."""

    def __init__(self, server: Server, *, max_prompt_len: int, max_answer_len: int, temperature: float | None) -> None:
        """`temperature` is for a request that sets none."""
        config, flags = server.config, server.line.flags
        self._model_config = config.model_config
        self._max_prompt_len = max(max_prompt_len, 0)
        servers_limit = config.model_config.override_generation_config.get("max_new_tokens")
        self._max_answer_len = min(max_answer_len, servers_limit or max_answer_len)
        self._defaults = dict(config.model_config.get_diff_sampling_param())
        if temperature is not None:
            self._defaults["temperature"] = temperature
        if flags.tool_parser_plugin:
            ToolParserManager.import_tool_parser(flags.tool_parser_plugin)
        if flags.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(flags.reasoning_parser_plugin)
        self._renderer = renderer_from_config(config)
        self._input_processor = InputProcessor(config, self._renderer)
        self._online = online_renderer(self._renderer, config, flags)

    def close(self) -> None:
        self._renderer.shutdown()

    # This renderer is not the engine's, so each prompt must carry its images itself: `skip_mm_cache`.

    async def chat(self, body: JsonObject) -> list[Prompt]:
        request = ChatCompletionRequest(**body)
        _, engine_inputs = await _rendered(self._online.render_chat(request, skip_mm_cache=True))
        max_tokens = request.max_completion_tokens or request.max_tokens
        return [self._prompt(request, each, max_tokens) for each in engine_inputs]

    async def completion(self, body: JsonObject, *, is_chat: bool = False) -> list[Prompt]:
        """`is_chat` is for the text of a chat, whose answer does not end at a completion's default of 16 tokens."""
        request = CompletionRequest(**body)
        if is_chat and body.get("max_tokens") is None:
            request.max_tokens = None
        engine_inputs = await _rendered(self._online.render_completion(request, skip_mm_cache=True))
        return [self._prompt(request, each, request.max_tokens) for each in engine_inputs]

    async def response(self, body: JsonObject) -> list[Prompt]:
        request = ResponsesRequest(**body)
        if request.previous_response_id:
            raise ValueError("it goes on from a response that only the server has")
        rendered = await _rendered(self._online.render_responses(request, skip_mm_cache=True))
        return [self._prompt(request, rendered.engine_input, request.max_output_tokens)]

    def _prompt(self, request: Any, engine_input: JsonObject, max_tokens: int | None) -> Prompt:
        if getattr(request, "use_beam_search", False):  # the Responses API has no such field
            raise ValueError("it asks for a beam search")
        num_tokens = extract_prompt_len(self._model_config, engine_input)
        if num_tokens > self._max_prompt_len:
            raise ValueError(f"it has more than the {self._max_prompt_len} tokens that --max-model-len leaves room for")
        max_model_len = self._model_config.max_model_len
        max_tokens = get_max_tokens(max_model_len, max_tokens, num_tokens, self._defaults, self._max_answer_len)
        params = request.to_sampling_params(max_tokens, self._defaults)
        # The engine makes further checks as a request comes in. By then a refusal would end the whole run.
        self._input_processor.process_inputs("check", engine_input, deepcopy(params), supported_tasks=("generate",))
        return Prompt(engine_input, params, num_tokens, params.temperature, params.structured_outputs is not None)


async def _rendered(rendering: Awaitable[Any]) -> Any:
    try:
        result = await rendering
    except ChatTemplateResolutionError:
        raise NoChatTemplate from None
    if isinstance(result, ErrorResponse):
        raise ValueError(result.error.message)
    return result
