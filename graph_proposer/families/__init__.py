"""The kinds of draft that the round serves. A new family is a folder here and a row below."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graph_proposer.families.family import Family

# Each is a package whose `FAMILY` describes it.
FAMILIES = [
    "graph_proposer.families.eagle3",
    "graph_proposer.families.eagle",
    "graph_proposer.families.mtp",
    "graph_proposer.families.dflash",
    "graph_proposer.families.dspark",
    "graph_proposer.families.draft_model",
]


def families() -> list["Family"]:
    return [import_module(package).FAMILY for package in FAMILIES]
