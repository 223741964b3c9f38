"""One way for our method to draft, among those that `tune` chooses from, and how its drafts fared."""

from typing import NamedTuple


class Variant(NamedTuple):
    head_steps: int
    shortest_match: int | None  # None is no lookup


class Runs(NamedTuple):
    """Each list has an entry for every token of an answer but the last, about the drafts that were made after it."""

    right: list[int]  # how many are the answer's next tokens
    verified: list[int]  # how many the target would verify. Only lookup on vLLM's CPU backend makes that less than k
