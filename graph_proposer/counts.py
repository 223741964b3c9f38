"""What a proposer has done. Everything here is known to the host, so counting never waits for the device."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from graph_proposer.dispatcher import Fallback


class Counts:
    """A prefill that is ingested eagerly and then replays counts as both a replay and a fallback."""

    def __init__(self) -> None:
        self.replays: Counter[int] = Counter()
        self.fallbacks: Counter[Fallback] = Counter()
        self.audits: Counter[str] = Counter()
        self.padded_rows = self.captures = 0

    def replay(self, bucket: int) -> None:
        self.replays[bucket] += 1
        self._add("replays", str(bucket))

    def fallback(self, reason: Fallback) -> None:
        self.fallbacks[reason] += 1
        self._add("fallbacks", reason.value)

    def padding(self, bucket: int, rows: int) -> None:
        self.padded_rows += rows
        self._add("padded_rows", str(bucket), rows)

    def audit(self, result: Literal["passed", "mismatch", "skipped"]) -> None:
        self.audits[result] += 1
        self._add("audits", result)

    def capture(self) -> None:
        self.captures += 1
        self._add("captures")

    def serving_with(self, buckets: Sequence[int]) -> None:
        """The buckets that have a graph now. For a subclass that publishes them."""

    def retired(self, remaining: Sequence[int]) -> None:
        """An audit has dropped a graph."""
        self.serving_with(remaining)

    def drafting_on(self, backend: str, reason: str, self_check: str) -> None:
        """Who drafts, why that is not who was asked, and the self-check's result. For the same subclass."""

    def log_if_due(self) -> None:
        """For the same subclass."""

    def _add(self, counter: str, label: str | None = None, amount: int = 1) -> None:
        """For the same subclass."""
