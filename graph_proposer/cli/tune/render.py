"""Sends each request of the sample through the server's front end, and accounts for those that it refuses."""

import argparse
import asyncio
from contextlib import closing
from copy import deepcopy

from pydantic import ValidationError

from graph_proposer.cli.records.messages import JsonObject, text_of
from graph_proposer.cli.records.shapes import Endpoint, Request
from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.engine.commands.frontend import Frontend, NoChatTemplate, Prompt
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.tune_engine import room_for_a_timing
from graph_proposer.errors import cause, naming_failure

# These say where a request goes and how its answers are delivered. `tune` takes one answer, from its own engine.
_DELIVERY = (
    "model", "n", "stream", "stream_options", "stream_interval", "priority", "kv_transfer_params", "ec_transfer_params",
)  # fmt: skip


def render(args: argparse.Namespace, server: Server, sample: Sample) -> tuple[list[Prompt], list[str]]:
    """Returns the prompts of the requests that the server would take, and notes for the operator.

    The other requests join the sample's `left_out`.
    """
    with naming_failure("vLLM cannot build prompts with these flags"):
        frontend = Frontend(
            server,
            max_prompt_len=server.max_model_len - room_for_a_timing(server),
            max_answer_len=args.max_tokens,
            temperature=args.temperature,
        )
    prompts: list[Prompt] = []
    lacks_template = False

    async def prompts_of(request: Request) -> list[Prompt]:
        nonlocal lacks_template
        body = {name: value for name, value in request.body.items() if name not in _DELIVERY}
        if request.endpoint is Endpoint.COMPLETIONS:
            return await frontend.completion(body)
        if not (args.raw or lacks_template):
            with_template = frontend.chat if request.endpoint is Endpoint.CHAT else frontend.response
            try:
                return await with_template(deepcopy(body))  # vLLM may change the body
            except NoChatTemplate:
                lacks_template = True
        return await frontend.completion(_as_completion(body), is_chat=True)

    async def render_all() -> None:
        for place, request in sample.requests:
            try:
                prompts.extend(await prompts_of(request))
            except ValidationError as error:  # its own message quotes the request
                first = error.errors()[0]
                name = first["loc"][0] if first["loc"] else "fields"
                sample.left_out.add(place, f"the server refuses its {name} ({first['msg']})")
            except Exception as error:  # a template may raise anything
                sample.left_out.add(place, cause(error))

    with closing(frontend):
        asyncio.run(render_all())
    if not prompts:
        raise ValueError(f"The model takes none of the prompts. {sample.left_out}")
    return prompts, ["The model has no chat template, so the prompts went in as they are."] if lacks_template else []


def _as_completion(body: JsonObject) -> JsonObject:
    """Returns a completion request with the text of a chat, or of a request of the Responses API."""
    messages = body.pop("messages", None) or [{"content": body.pop(name, None)} for name in ("instructions", "input")]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if body.get("tools") or not all(map(text_of, parts)):
        raise ValueError("its tools or media need a chat template")
    max_tokens = body.get("max_completion_tokens") or body.get("max_output_tokens") or body.get("max_tokens")
    return body | {"prompt": text_of(messages), "max_tokens": max_tokens}
