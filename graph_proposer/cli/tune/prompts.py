"""The sample of the operator's requests that `tune` runs, by kind of traffic."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from graph_proposer.cli.records import read_records
from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.records.shapes import Request

MAX_KINDS = 16  # the rest share one row
OTHER_KINDS = "(the others)"


class Entry(NamedTuple):
    path: Path
    place: str  # such as "line 3"
    request: Request
    kind: str  # the record's category, or else its file


@dataclass(frozen=True)
class Sample:
    entries: list[Entry]  # in the order of the files
    records: Counter[str]  # of each kind, in the whole files
    left_out: dict[Path, LeftOut]  # of the whole files

    @property
    def num_left_out(self) -> int:
        return sum(account.count for account in self.left_out.values())

    def what_was_left_out(self) -> str:
        accounts = {path: str(account) for path, account in self.left_out.items() if account.count}
        if len(self.left_out) == 1:
            return "".join(accounts.values())
        return " ".join(f"{str(path)!r}: {account}" for path, account in accounts.items())


def read_prompts(paths: Sequence[Path], count: int) -> Sample:
    """Returns a sample that is the same each time. The kinds get equal parts of it, and at least a request each."""
    left_out = {path: LeftOut() for path in paths}
    records = Counter[str]()
    luck = random.Random(0)
    heaps: dict[str, list[tuple[float, int, Entry]]] = defaultdict(list)  # of each kind's luckiest
    entries = chain.from_iterable(_entries(path, account) for path, account in left_out.items())
    for order, entry in enumerate(entries):
        if entry.kind not in records and len(records) >= MAX_KINDS:
            entry = entry._replace(kind=OTHER_KINDS)
        records[entry.kind] += 1
        heap = heaps[entry.kind]
        (heapq.heappush if len(heap) < count else heapq.heappushpop)(heap, (luck.random(), order, entry))
    in_turns = zip_longest(*(sorted(heap, reverse=True) for heap in heaps.values()))
    chosen = [drawn for turn in in_turns for drawn in turn if drawn][: max(count, len(records))]
    return Sample([entry for _, _, entry in sorted(chosen, key=lambda drawn: drawn[1])], records, left_out)


def _entries(path: Path, left_out: LeftOut) -> Iterator[Entry]:
    has_any = False
    for record in read_records(path, left_out, by_line=True):
        if record.request is None:
            left_out.add(record.place, "it has only answers, and no message whose role is user or human")
        elif record.request.has_media_apart:
            left_out.add(record.place, 'its media are outside its messages, and belong in parts such as "image_url"')
        else:
            has_any = True
            yield Entry(path, record.place, record.request, kind=record.category or str(path))
    if not has_any:
        raise ValueError(f"{str(path)!r} holds no prompt that can be sent. {left_out}")
