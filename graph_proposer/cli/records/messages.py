"""A chat's messages in OpenAI's form, and the text in a message, an API's response or a field of a data set."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeGuard

JsonObject = dict[str, Any]

# ShareGPT's names and LLaMA-Factory's.
_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
}
# Where an object keeps text or further objects: a message, a content part, a choice or an item of the Responses API.
_TEXT_FIELDS = (
    "reasoning_content", "reasoning", "thinking", "summary", "content", "value", "text", "refusal", "message", "delta",
    "turns", "messages", "tool_calls", "function", "function_call", "choices", "output", "body",
)  # fmt: skip


class Unreadable(Exception):
    """A record cannot be used. The message gives the cause, and quotes none of the record's text."""


def is_message(value: object) -> TypeGuard[JsonObject]:
    if not isinstance(value, dict):
        return False
    has_role = isinstance(value.get("role") or value.get("from"), str)
    return has_role and bool(value.keys() & {"content", "value", "tool_calls", "function_call"})


def is_chat(value: object) -> TypeGuard[list[object]]:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def openai_messages(chat: object) -> list[JsonObject]:
    if not isinstance(chat, list) or not all(map(is_message, chat)):
        raise Unreadable('it has a message without "role" and "content", or "from" and "value"')
    return [_openai_message(message) for message in chat]


def _openai_message(message: JsonObject) -> JsonObject:
    role = (message.get("role") or message["from"]).strip().lower()
    # A data set that was exported from a table has every column in every message, with null where it does not apply.
    rest = {name: value for name, value in message.items() if value is not None and name not in ("from", "value")}
    return rest | {"role": _ROLES.get(role, role), "content": message.get("content", message.get("value"))}


def text_of(value: object) -> str:
    """Returns all the text in a value. Images, ids and other metadata have none."""
    text = "\n".join(filter(None, _texts(value)))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unreadable("it has half of a surrogate pair") from None
    return text


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | float):
        yield json.dumps(value)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict) and "arguments" in value:
        yield _tool_call(value.get("name"), value["arguments"])
    elif isinstance(value, dict):
        for name in _TEXT_FIELDS:
            is_copy = name == "reasoning" and value.get("reasoning_content")  # vLLM has sent it under both names
            if not is_copy:
                yield from _texts(value.get(name))


def _tool_call(name: object, arguments: object) -> str:
    """Returns the call much as a model writes it. The API holds the arguments as JSON inside a string."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
