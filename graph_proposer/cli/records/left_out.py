"""The account of the records that a command did not use."""

from dataclasses import dataclass, field

NAMED_PLACES = 5  # for each cause
NAMED_CAUSES = 10


@dataclass
class _Group:
    count: int = 0
    places: list[str] = field(default_factory=list)


class LeftOut:
    """Counts every record, and names the first few for each cause."""

    def __init__(self) -> None:
        self.count = 0
        self._by_cause: dict[str, _Group] = {}

    def add(self, place: str, cause: str) -> None:
        self.count += 1
        if cause not in self._by_cause and len(self._by_cause) >= NAMED_CAUSES:
            cause = "other causes"
        group = self._by_cause.setdefault(cause, _Group())
        group.count += 1
        if len(group.places) < NAMED_PLACES:
            group.places.append(place)

    def __str__(self) -> str:
        if not self.count:
            return ""
        sentences = [f"Left out {self.count:,} of the records."]
        for cause, group in self._by_cause.items():
            unnamed = group.count - len(group.places)
            places = ", ".join(group.places) + (f" and {unnamed:,} more" if unnamed else "")
            sentences.append(f"At {places}: {cause.rstrip('.')}.")
        return " ".join(sentences)
