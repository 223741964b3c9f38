"""A file's text, read a bounded piece at a time, and what plain text is cut into."""

import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.records.shapes import FIELDS

MAX_RECORD = 64 << 20  # characters in a line of plain text or in a JSON record. Images make records large
TOO_LONG = f"is longer than the limit of {MAX_RECORD >> 20} Mi characters"
CHUNK = 1 << 16  # characters
PASSAGE = 1000  # characters

# An object, a list of objects or of lists, or a string with escapes. Prose may well start with "[1]" or a quotation.
_JSON_START = re.compile(r'\s*(?:(?:\[\s*)*\{\s*"|\[\s*"|"[^"\n]*\\[un"].*"[ \t]*(?:\n|\Z))')
# One of a record's fields, or text that JSON has escaped. A tokenizer would count the escapes and not the text.
_JSON_INSIDE = re.compile(rf'[{{,] ?"(?:{"|".join(FIELDS)})": ?["\[{{]|(?:\\u[0-9a-fA-F]{{4}}){{2}}')
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a byte that is not UTF-8 is read as half of a surrogate pair


class Text:
    """The part of a file that has been read and not yet used is `buffer[position:]`."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.buffer = ""
        self.position = 0
        self.line = 1  # of `position`
        self.read_more()

    @property
    def num_unused(self) -> int:
        return len(self.buffer) - self.position

    def read_more(self) -> bool:
        """Doubles the unused part, but not far past the limit of a record. Returns False at the end of the file."""
        more = self._file.read(max(CHUNK, min(self.num_unused, MAX_RECORD - self.num_unused)))
        if bad := _NOT_TEXT.search(more):
            line = self.line + self.buffer.count("\n", self.position) + more.count("\n", 0, bad.start())
            if bad[0] == "\0":
                raise ValueError(f"line {line} has a zero byte, as UTF-16 and binary files do. Save it as UTF-8")
            raise ValueError(f"line {line} is not text in UTF-8. If the file is gzipped, its name must end in .gz")
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return bool(more)

    def advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def read_line(self) -> str:
        """Returns the next line with its line break, or "" at the end of the file."""
        while (end := self.buffer.find("\n", self.position) + 1) == 0:
            if self.num_unused > MAX_RECORD or not self.read_more():
                end = len(self.buffer)
                break
        if end - self.position > MAX_RECORD:
            raise ValueError(f"line {self.line} {TOO_LONG}")
        line = self.buffer[self.position : end]
        self.advance(end)
        return line


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        yield Text(file)


def starts_as_json(text: Text) -> bool:
    return _JSON_START.match(text.buffer) is not None


def plain_lines(text: Text, left_out: LeftOut) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, except for lines with JSON records in them, such as a log's."""
    prose_size = json_size = first_json_line = number = 0
    while line := text.read_line():
        number += 1
        if _JSON_INSIDE.search(line):
            left_out.add(f"line {number}", "it has JSON amid plain text")
            json_size += len(line)
            first_json_line = first_json_line or number
        else:
            prose_size += len(line)
            yield number, line
    if json_size > prose_size:
        raise ValueError(
            f"it mixes JSON, as on line {first_json_line}, with other text. "
            "Keep only the records, with nothing before or after one on its line"
        )


def passages(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Yields each passage with its first line's number. It cuts before an unindented line, as tokenizers do."""
    start = 1
    passage = ""
    for number, line in lines:
        if len(passage) >= (10 * PASSAGE if line[0].isspace() else PASSAGE):
            yield start, passage
            start = number
            passage = ""
        passage += line
    yield start, passage
