"""Sends each request of the sample through the server's front end, and accounts for those that it refuses."""

import argparse
import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy

from pydantic import ValidationError

from graph_proposer.cli.records.messages import JsonObject, text_of
from graph_proposer.cli.records.shapes import Endpoint, Request
from graph_proposer.cli.tune.prompts import Sample
from graph_proposer.cli.tune.traffic import Load, Workload
from graph_proposer.engine.commands.frontend import Frontend, NoChatTemplate, Prompt
from graph_proposer.engine.commands.server import Server
from graph_proposer.engine.commands.tune_engine import room_for_a_timing
from graph_proposer.errors import cause, naming_failure

# These say where a request goes and how its answers are delivered. `tune` takes them from its own engine.
_DELIVERY = (
    "model", "stream", "stream_options", "stream_interval", "priority", "kv_transfer_params", "ec_transfer_params",
)  # fmt: skip


def render(args: argparse.Namespace, server: Server, sample: Sample) -> tuple[list[Prompt], Workload, list[str]]:
    """Returns the prompts of the requests that the server would take, what they stand for, and notes for the operator.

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
    kinds: list[str] = []  # of each prompt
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
        for path, place, request, kind in sample.entries:
            try:
                rendered = await prompts_of(request)
            except ValidationError as error:  # its own message quotes the request
                first = error.errors()[0]
                name = first["loc"][0] if first["loc"] else "fields"
                sample.left_out[path].add(place, f"the server refuses its {name} ({first['msg']})")
            except Exception as error:  # a template may raise anything
                sample.left_out[path].add(place, cause(error))
            else:
                prompts.extend(rendered)
                kinds.extend([kind] * len(rendered))

    with closing(frontend):
        asyncio.run(render_all())
    if not prompts:
        raise ValueError(f"The model takes none of the prompts. {sample.what_was_left_out()}")
    notes = ["The model has no chat template, so the prompts went in as they are."] if lacks_template else []
    return prompts, _workload(server, sample, prompts, kinds), notes + _notes(sample, prompts)


def _workload(server: Server, sample: Sample, prompts: Sequence[Prompt], kinds: Sequence[str]) -> Workload:
    """A request for `n` answers is answered once, and that answer counts `n` times."""
    sampled = Counter(entry.kind for entry in sample.entries)
    shares_its_prompt = server.config.cache_config.enable_prefix_caching
    return [
        Load(
            kind,
            answers=prompt.params.n * sample.records[kind] / sampled[kind],
            prompt_tokens=prompt.num_tokens / (prompt.params.n if shares_its_prompt else 1),
        )
        for prompt, kind in zip(prompts, kinds, strict=True)
    ]


def _notes(sample: Sample, prompts: Sequence[Prompt]) -> list[str]:
    notes = [sample.what_was_left_out()] if sample.num_left_out else []
    if count := sum(entry.request.has_later_turns for entry in sample.entries):
        notes.append(f'Only the first of the "turns" was asked in {count} of the records. The rest need its answer.')
    temperatures = sorted(prompt.temperature for prompt in prompts)
    if temperatures[0] != temperatures[-1]:
        notes.append(
            f"The temperature is a mean. Each request has its own: {temperatures[0]:g} to {temperatures[-1]:g}."
        )
    if count := sum(prompt.has_grammar for prompt in prompts):
        notes.append(f"The grammar in {count} of the requests counts in the acceptance, but not in a round's time.")
    return notes


def _as_completion(body: JsonObject) -> JsonObject:
    """Returns a completion request with the text of a chat, or of a request of the Responses API."""
    messages = body.pop("messages", None) or [{"content": body.pop(name, None)} for name in ("instructions", "input")]
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if body.get("tools") or not all(map(text_of, parts)):
        raise ValueError("its tools or media need a chat template")
    max_tokens = body.get("max_completion_tokens") or body.get("max_output_tokens") or body.get("max_tokens")
    return body | {"prompt": text_of(messages), "max_tokens": max_tokens}
