"""The sample of the operator's requests that `tune` runs."""

import heapq
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graph_proposer.cli.records import read_records
from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.records.shapes import Request


@dataclass(frozen=True)
class Sample:
    requests: list[tuple[str, Request]]  # each with its place in the file
    left_out: LeftOut  # of the whole file


def read_prompts(path: Path, count: int) -> Sample:
    """Returns a sample that is the same each time."""
    left_out = LeftOut()
    order = random.Random(0)
    chosen = heapq.nsmallest(count, enumerate(_requests(path, left_out)), key=lambda _: order.random())
    if not chosen:
        raise ValueError(f"{str(path)!r} holds no prompt that can be sent. {left_out}")
    return Sample([request for _, request in sorted(chosen)], left_out)


def _requests(path: Path, left_out: LeftOut) -> Iterator[tuple[str, Request]]:
    for record in read_records(path, left_out, by_line=True):
        if record.request is None:
            left_out.add(record.place, "it has only answers, and no message whose role is user or human")
        elif record.request.has_media_apart:
            left_out.add(record.place, 'its media are outside its messages, and belong in parts such as "image_url"')
        else:
            yield record.place, record.request
