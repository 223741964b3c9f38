"""What a record asks and what it answers, in the shapes of OpenAI's API and batch files, TRL and benchmarks."""

import json
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeGuard

from graph_proposer.cli.records.messages import JsonObject, Unreadable, is_chat, openai_messages, text_of

_CHATS = "messages", "conversations", "conversation"
_SYSTEM = "system", "system_prompt"
# The fields of a question that is no chat, in the order in which they are joined.
_QUESTIONS = (
    "instruction", "context", "article", "document", "input", "prompt", "question", "query", "problem",
    "problem_statement",
)  # fmt: skip
_ANSWERS = (
    "output", "completion", "completions", "response", "responses", "answer", "answers", "solution",
    "canonical_solution", "code", "reference", "ideal", "target", "highlights", "summary", "generated_text", "chosen",
    "rejected", "preferred_output", "non_preferred_output",
)  # fmt: skip
FIELDS = (*_CHATS, *_QUESTIONS, *_ANSWERS, "turns", "choices", "text", "role")

# What a row of a data set may say about its request. Its other columns could clash with the API's names.
_SETTINGS = "tools", "tool_choice", "chat_template_kwargs", "temperature", "top_p", "top_k", "max_tokens"
_MEDIA = "image", "images", "video", "videos", "audio", "audios"


class Endpoint(Enum):
    CHAT = "/chat/completions"  # before COMPLETIONS, since its path ends in that one's
    COMPLETIONS = "/completions"
    RESPONSES = "/responses"


@dataclass(frozen=True)
class Request:
    """What a client would send to the server to get the record's last answer."""

    endpoint: Endpoint
    body: JsonObject
    has_later_turns: bool = False  # questions that follow the model's answer to this one
    has_media_apart: bool = False  # images or the like in a field of their own, which the server would not read


@dataclass(frozen=True)
class Record:
    place: str  # in the file, such as "line 3"
    request: Request | None  # None if the record holds only answers
    prompts: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # and plain text, which is no one's turn
    category: str = ""  # its kind of traffic, if it names one


def parse_record(value: object, place: str) -> Record:
    if isinstance(value, list):
        value = {"messages": value}
    elif isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, dict):
        raise Unreadable("it is not an object, a list of messages or a string")
    fields, endpoint = _unwrapped(value)
    answers = [text_of(fields[name]) for name in _ANSWERS if name in fields and name not in ("chosen", "rejected")]
    if _are_objects(fields.get("choices")):  # of a response. Those of a question are strings
        answers.append(text_of(fields["choices"]))

    request: Request | None
    if endpoint is Endpoint.COMPLETIONS:
        prompt = fields.get("prompt", [])
        prompts = [text_of(each) for each in (prompt if isinstance(prompt, list) else [prompt]) if type(each) is str]
        request = Request(endpoint, fields)
    elif endpoint is Endpoint.RESPONSES:
        items = fields["input"] if isinstance(fields.get("input"), list) else [fields.get("input")]
        prompts = [text_of(each) for each in (fields.get("instructions"), *items) if not _is_by_model(each)]
        answers += [text_of(each) for each in items if _is_by_model(each)]
        request = Request(endpoint, {name: each for name, each in fields.items() if name not in _ANSWERS})
    else:
        chat = _chat(fields)
        prompts = [text_of(message) for message in chat if not _is_by_model(message)]
        answers += [text_of(message) for message in chat if _is_by_model(message)]
        answers += [_last_answer(fields[name]) for name in ("chosen", "rejected") if name in fields]
        if _is_bare_text(fields):
            prompts, answers = [], answers + prompts
        request = _chat_request(fields, chat)
        prompts += map(text_of, _later_turns(fields))

    category = str(fields["category"]).strip() if isinstance(fields.get("category"), str | int) else ""
    record = Record(place, request, list(filter(str.strip, prompts)), list(filter(str.strip, answers)), category)
    if not (record.request or record.prompts or record.answers):
        if fields.keys() & FIELDS:
            raise Unreadable("it has no text")
        raise Unreadable('it has no field that is known to hold text, such as "messages", "prompt" or "response"')
    return record


def _unwrapped(record: JsonObject) -> tuple[JsonObject, Endpoint | None]:
    """Returns the request's fields beside the answer's, and the endpoint if the record is a call of the API."""
    fields = _without_nulls(record)
    response = fields.get("response")
    status = response.get("status_code", 200) if isinstance(response, dict) else 200
    if ("custom_id" in fields and fields.get("error")) or status != 200:
        raise Unreadable("its request failed")
    # A batch file has the request under "body", a log under "request", and OpenAI's preference data under "input".
    for wrapper in ("request", "body", "input", "extra_body"):
        if isinstance(fields.get(wrapper), dict):
            inner = _without_nulls(fields.pop(wrapper))
            fields |= inner

    url = fields.get("url")
    if isinstance(url, str) and (isinstance(record.get("body"), dict) or url.startswith("/v1/")):
        for endpoint in Endpoint:
            if url.rstrip("/").endswith(endpoint.value):
                return fields, endpoint
        raise Unreadable("its endpoint generates no text")
    if fields.keys() & _CHATS:
        return fields, None
    # A data set may name a model too, but then it has that model's answer as text.
    is_call = "model" in fields and not any(isinstance(fields.get(name), str) for name in _ANSWERS)
    if is_call and "prompt" in fields and not is_chat(fields["prompt"]):
        return fields, Endpoint.COMPLETIONS
    if "input" in fields and "instruction" not in fields and (is_call or "instructions" in fields):
        return fields, Endpoint.RESPONSES
    return fields, None


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _are_objects(value: object) -> TypeGuard[list[JsonObject]]:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_by_model(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _is_bare_text(fields: JsonObject) -> bool:
    """Whether the record is a text that is no one's turn. Beside an answer, as in MBPP, a text is the question."""
    return fields.keys() & FIELDS == {"text"}


def _chat(fields: JsonObject) -> list[JsonObject]:
    """Returns the record's conversation, without the answers that it keeps in fields of their own."""
    chats = [fields[name] for name in _CHATS if name in fields]
    chats += [fields[name] for name in (*_QUESTIONS, "turns") if is_chat(fields.get(name))]
    if chats:
        chat = openai_messages(chats[0])
    elif is_chat(fields.get("chosen")) and len(fields["chosen"]) > 1:  # TRL's preferences with an implicit prompt
        chat = openai_messages(fields["chosen"])[:-1]
    elif question := _question(fields):
        chat = [*_history(fields.get("history", [])), {"role": "user", "content": question}]
    else:
        return []
    system = "\n".join(text_of(fields[name]) for name in _SYSTEM if name in fields)
    if system.strip() and all(message["role"] != "system" for message in chat):
        return [{"role": "system", "content": system}, *chat]
    return chat


def _question(fields: JsonObject) -> str:
    parts = [fields[name] for name in _QUESTIONS if name in fields]
    if isinstance(fields.get("turns"), list):
        parts += fields["turns"][:1]
    parts = parts or [fields.get("text")]
    parts += [fields[name] for name in ("choices", "options") if name in fields and not _are_objects(fields[name])]
    return "\n".join(filter(str.strip, map(text_of, parts)))


def _later_turns(fields: JsonObject) -> list[object]:
    """Returns the questions after the first in one of MT-Bench's records."""
    turns = fields.get("turns")
    return turns[1:] if isinstance(turns, list) and not is_chat(turns) else []


def _history(pairs: object) -> list[JsonObject]:
    """Returns the messages of the earlier questions and answers in one of Alpaca's records."""
    if is_chat(pairs):
        return openai_messages(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unreadable('its "history" is not a list of questions with their answers')
    roles = "user", "assistant"
    return [{"role": role, "content": text_of(text)} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _last_answer(preference: object) -> str:
    """A preferred or rejected answer may come with the whole conversation before it."""
    return text_of(preference[-1] if is_chat(preference) else preference)


def _chat_request(fields: JsonObject, chat: list[JsonObject]) -> Request | None:
    """The request ends before the chat's last answer, since the model is to give that. A tool's result stays."""
    messages = list(chat)
    while messages and _is_by_model(messages[-1]) and not fields.get("continue_final_message"):
        messages.pop()
    if not any(message["role"] in ("user", "system", "developer") for message in messages):
        return None
    body = {name: value for name, value in fields.items() if name in _SETTINGS or "messages" in fields}
    if tools := body.pop("tools", None):
        body["tools"] = _tools(tools)
    return Request(
        Endpoint.CHAT,
        {name: value for name, value in body.items() if name not in FIELDS} | {"messages": messages},
        has_later_turns=bool(_later_turns(fields)),
        has_media_apart=any(fields.get(name) for name in _MEDIA),
    )


def _tools(tools: object) -> object:
    """Data sets keep the tools as JSON in a string, and some leave out the wrapper around each function."""
    if isinstance(tools, str):
        try:
            tools = json.loads(tools)
        except ValueError:
            raise Unreadable('its "tools" are not JSON') from None
    if not _are_objects(tools):
        return tools  # the server will name what is wrong with them
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None
