"""The operator's prompts, as the server would be given them."""

import argparse
import heapq
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graph_proposer.checkpoint.report import cause
from graph_proposer.cli.texts import Message, read_texts


class Prompt(NamedTuple):
    number: int  # among the file's prompts, from 1
    messages: list[Message]


def read_prompts(path: Path, count: int) -> list[Prompt]:
    """A sample that is the same each time. A chat ends with its last question, since the model gives the answer."""
    prompts = (Prompt(number, _question(chat)) for number, chat in enumerate(read_texts(path, by_line=True), 1))
    order = random.Random(0)
    sample = heapq.nsmallest(count, prompts, key=lambda _: order.random())
    if not any(prompt.messages for prompt in sample):
        raise ValueError(f"{str(path)!r} holds only answers, and no message whose role is user or human.")
    return sample


def _question(chat: list[Message]) -> list[Message]:
    end = max((end for end, message in enumerate(chat, 1) if message.role in ("user", None)), default=0)
    return chat[:end]


def tokenize(
    prompts: Sequence[Prompt], server: Any, flags: argparse.Namespace, longest: int, *, raw: bool
) -> tuple[list[list[int]], list[str]]:
    """Returns the tokens of those that the server would take, and notes for the operator."""
    from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
    from vllm.exceptions import ChatTemplateResolutionError
    from vllm.renderers import ChatParams, renderer_from_config
    from vllm.renderers.chat_utils import load_chat_template

    settings = {"add_generation_prompt": True} | resolve_default_chat_template_kwargs(flags)
    params = ChatParams(load_chat_template(flags.chat_template), flags.chat_template_content_format, settings)
    renderer, taken, refused = renderer_from_config(server), [], []
    notes: list[str] = []

    def render(messages: list[Message]) -> Any:
        if not messages:
            raise ValueError("it has no message whose role is user or human")
        if not raw and not notes:
            chat = [{"role": role or "user", "content": text} for role, text in messages]
            try:
                return renderer.render_chat([chat], params)[1][0]
            except ChatTemplateResolutionError:
                notes.append("The model has no chat template, so the prompts went in as they are.")
        return renderer.render_cmpl([{"prompt": "\n".join(text for _, text in messages)}])[0]

    for number, messages in prompts:
        try:
            if len(tokens := render(messages)["prompt_token_ids"]) > longest:
                raise ValueError(f"it has {len(tokens)} tokens, and --max-model-len leaves room for {max(longest, 0)}")
            taken.append(tokens)
        except Exception as error:  # a template may raise anything
            refused.append(f"prompt {number} ({cause(error)})")
    renderer.shutdown()
    if not taken:
        raise ValueError(f"The model takes none of the prompts, such as {refused[0]}.")
    return taken, notes + [f"Left out {len(refused)} of the prompts, such as {first}." for first in refused[:1]]
