"""Writes the tables of reference.md from the code. `make docs` runs it."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from graph_proposer.engine.patches import How, Patch
from graph_proposer.reasons import Reason

PAGE = Path(__file__).with_name("reference.md")
_MARKED_PLACE = re.compile(r"(?s)<!-- table: (\w+) -->\n.*?<!-- end -->")


def with_current_tables(page: str) -> str:
    tables = {kind.__name__: _reasons(kind) for kind in Reason.__subclasses__()}
    tables["Patch"] = "\n\n".join(_patches(how) for how in How)
    if unplaced := tables.keys() - set(_MARKED_PLACE.findall(page)):
        raise ValueError(f"{PAGE.name} has no marked place for the tables {sorted(unplaced)}.")
    return _MARKED_PLACE.sub(lambda place: f"<!-- table: {place[1]} -->\n{tables[place[1]]}\n<!-- end -->", page)


def _reasons(kind: type[Reason]) -> str:
    return _table(["Reason", "Meaning"], ([f"`{reason.label}`", reason.sentence] for reason in kind))


def _patches(how: How) -> str:
    """Neighbours that have the same reason share a row."""
    patches = [patch for patch in Patch if patch.how is how]
    rows = ([", ".join(map(_name, group)), reason] for reason, group in groupby(patches, lambda patch: patch.reason))
    return _table([how.value[0].upper() + how.value[1:], "Why"], rows)


def _name(patch: Patch) -> str:
    owner = re.split("[.:]", patch.owner)[-1]
    return f"`{owner}.{patch.attribute}`" + (f" (from {patch.since})" if patch.since else "")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    return "\n".join([head, "|---" * len(headings) + "|", *body])


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
