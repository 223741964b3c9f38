"""The time that some work of an engine takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    target_ms: float  # includes the engine's own work
    draft_ms: float = 0.0

    @property
    def ms(self) -> float:
        return self.target_ms + self.draft_ms
