"""The records in a file of JSON, one at a time, whether it has one a line or a list of them."""

import json
import re
from collections.abc import Iterator

from graph_proposer.cli.records.files import MAX_RECORD, TOO_LONG, Text
from graph_proposer.cli.records.messages import is_message

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_LONGEST_LITERAL = 16  # an error this near the end of the buffer may come from a word or an escape that is cut off


def json_values(text: Text) -> Iterator[tuple[str, object]]:
    """Yields each record with its place in the file."""
    while first := _peek(text):
        if first == "[":
            yield from _list_items(text)
        else:
            yield f"line {text.line}", _decode(text)


def _list_items(text: Text) -> Iterator[tuple[str, object]]:
    """A list of messages is one record, a chat. Any other list holds a record in each item."""
    start = text.line
    chat: list[object] = []
    chat_size = 0
    for number, (line, item) in enumerate(_items(text), 1):
        if chat or (number == 1 and is_message(item)):
            chat.append(item)
            chat_size += len(str(item))
            if chat_size > MAX_RECORD:
                raise ValueError(f"the record on line {start} {TOO_LONG}")
        else:
            yield f"record {number} (line {line})", item
    if chat:
        yield f"line {start}", chat


def _items(text: Text) -> Iterator[tuple[int, object]]:
    text.advance(text.position + 1)  # past "["
    while _peek(text) != "]":
        yield text.line, _decode(text)
        if _peek(text) == ",":
            text.advance(text.position + 1)
        elif _peek(text) != "]":
            raise ValueError(f"line {text.line} is not JSON (a list needs ',' or ']' here)")
    text.advance(text.position + 1)


def _peek(text: Text) -> str:
    """Skips white space, and returns the next character, or "" at the end of the file."""
    while not (found := _NOT_SPACE.search(text.buffer, text.position)):
        text.advance(len(text.buffer))
        if not text.read_more():
            return ""
    text.advance(found.start())
    return found[0]


def _decode(text: Text) -> object:
    while True:
        try:
            value, end = _DECODER.raw_decode(text.buffer, text.position)
        except RecursionError:
            raise ValueError(f"the JSON from line {text.line} is nested too deeply") from None
        except json.JSONDecodeError as error:
            is_cut_off = error.msg.startswith("Unterminated string") or len(text.buffer) - error.pos < _LONGEST_LITERAL
            if is_cut_off and text.num_unused > MAX_RECORD:
                raise ValueError(f"the record on line {text.line} {TOO_LONG}") from None
            if not (is_cut_off and text.read_more()):
                raise ValueError(
                    f"line {text.line} is not JSON, or starts a record that is not ({error.msg})"
                ) from None
        else:
            text.advance(end)
            return value
