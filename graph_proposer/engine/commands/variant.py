"""One way for our method to draft, among those that `tune` chooses from."""

from typing import NamedTuple


class Variant(NamedTuple):
    head_steps: int
    shortest_match: int | None  # None is no lookup
