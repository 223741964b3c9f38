"""An operator's own prompts and answers: plain text, or JSON records in the shapes that people keep them in."""

import zlib
from collections.abc import Iterator
from pathlib import Path

from graph_proposer.cli.records.files import open_text, passages, plain_lines, starts_as_json
from graph_proposer.cli.records.json_values import json_values
from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.records.messages import Unreadable
from graph_proposer.cli.records.shapes import Record, parse_record

JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
TABLE_SUFFIXES = ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"


def read_records(path: Path, left_out: LeftOut, *, by_line: bool) -> Iterator[Record]:
    """Yields the file's records, and adds to `left_out` each one that it does not yield.

    In plain text, `by_line` makes a record of each line, as for a list of prompts. Otherwise the text comes in
    passages that keep their line breaks.
    """
    is_empty = True
    try:
        for place, value in _values(path, left_out, by_line):
            try:
                record = parse_record(value, place)
            except Unreadable as error:
                left_out.add(place, str(error))
            except RecursionError:
                left_out.add(place, "it is nested too deeply")
            else:
                is_empty = False
                yield record
        if is_empty:
            raise ValueError(f"it holds no text. {left_out}".rstrip(". "))
    except (OSError, ValueError, EOFError, zlib.error) as error:  # gzip raises the last two for a damaged file
        raise ValueError(f"Cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}.") from None


def _values(path: Path, left_out: LeftOut, by_line: bool) -> Iterator[tuple[str, object]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in TABLE_SUFFIXES:
        raise ValueError('it is a table. Export it as JSON Lines, with columns such as "prompt" and "response"')
    with open_text(path) as text:
        if suffix in JSON_SUFFIXES or starts_as_json(text):
            yield from json_values(text)
        elif by_line:
            yield from ((f"line {at}", line.strip()) for at, line in plain_lines(text, left_out) if line.strip())
        else:
            yield from ((f"line {at}", each) for at, each in passages(plain_lines(text, left_out)) if each.strip())
