"""An operator's own texts: plain text, JSON Lines or a JSON list, with chats in OpenAI's or ShareGPT's form."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

PASSAGE = 1000  # characters
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
# The fields of a record that is no chat, and whose words each holds.
_FIELDS: dict[str, str | None] = {
    **dict.fromkeys(("instruction", "input", "prompt", "question"), "user"),
    **dict.fromkeys(("output", "completion", "response", "answer"), "assistant"),
    "text": None,
}
_CHATS = "messages", "conversations"


class Message(NamedTuple):
    role: str | None  # "user", "assistant" or another of a chat's; None for text that is no one's turn
    content: str


def read_texts(path: Path, *, by_line: bool) -> Iterator[list[Message]]:
    """Each record's messages. A name that ends in .jsonl, .ndjson or .json says that the file has records.

    Any other file is plain text. `by_line` makes a record of each of its lines, as for a list of prompts. Otherwise
    it comes in passages that keep their line breaks.
    """
    suffix, is_empty = path.suffix.lower(), True
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = _lines(file)
            records: Iterator[list[Message]]
            if suffix in (".jsonl", ".ndjson"):
                records = (_record(_json(line, at), f"line {at}") for at, line in enumerate(lines, 1) if line.strip())
            elif suffix == ".json":
                records = _listed(_json("".join(lines), 1))
            else:
                records = ([Message(None, text)] for text in (map(str.strip, lines) if by_line else _passages(lines)))
            for record in records:
                if messages := [message for message in record if message.content.strip()]:
                    is_empty = False
                    yield messages
        if is_empty:
            raise ValueError("it holds no text")
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {getattr(error, 'strerror', error)}.") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(file, 1):
        if not _is_unicode(line):
            raise ValueError(f"line {number} is not text in UTF-8")
        if "\0" in line:
            raise ValueError(f"line {number} has a zero byte, as UTF-16 and binary files do. Save it as UTF-8")
        yield line


def _is_unicode(text: str) -> bool:
    """A byte that is not UTF-8 is read as half of a surrogate pair, and JSON can spell one out."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _passages(lines: Iterator[str]) -> Iterator[str]:
    """Cut before a line that is not indented, where a tokenizer would cut too."""
    passage = ""
    for line in lines:
        if len(passage) >= (10 * PASSAGE if line[0].isspace() else PASSAGE):
            yield passage
            passage = ""
        passage += line
    yield passage


def _json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        advice = ". A file with one record a line needs a name that ends in .jsonl" * (error.msg == "Extra data")
        raise ValueError(f"line {first_line + error.lineno - 1} is not JSON ({error.msg}){advice}") from None
    except RecursionError:
        raise ValueError(f"the JSON from line {first_line} is nested too deeply") from None


def _listed(records: Any) -> Iterator[list[Message]]:
    for number, record in enumerate(records if isinstance(records, list) else [records], 1):
        yield _record(record, f"record {number}")


def _record(record: Any, place: str) -> list[Message]:
    if isinstance(record, str):
        return [Message(None, _content(record, place))]
    fields = record if isinstance(record, dict) else {}
    turns = record if isinstance(record, list) else next((fields[name] for name in _CHATS if name in fields), None)
    if isinstance(turns, list):
        return [_turn(turn, place) for turn in turns]
    if turns is not None or not fields.keys() & _FIELDS.keys():
        raise ValueError(f"{place} has no list under {' or '.join(_CHATS)}, and no text under {', '.join(_FIELDS)}")
    return [Message(role, _content(fields[name], place)) for name, role in _FIELDS.items() if name in fields]


def _turn(turn: Any, place: str) -> Message:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f'{place} has a message without "role" and "content", or "from" and "value"')
    parts = turn.get("reasoning_content") or turn.get("reasoning"), turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") and json.dumps(turn["tool_calls"], ensure_ascii=False)
    texts = (_content(part, place) for part in (*parts, calls or None))
    return Message(_ROLES.get(role.lower(), role.lower()), "\n".join(filter(None, texts)))


def _content(content: Any, place: str) -> str:
    """Of a list of parts, only those that are text."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "\n".join(_content(part["text"], place) for part in content if "text" in part)
    if content is not None and not isinstance(content, str):
        raise ValueError(f"{place} has {json.dumps(content)[:40]} where text belongs")
    if not _is_unicode(content or ""):
        raise ValueError(f"{place} has half of a surrogate pair")
    return content or ""
