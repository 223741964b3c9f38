"""`speculator_options` in `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

MAX_WINDOW = 2**31 - 1  # lengths are int32


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    buckets: list[int] | None = None  # None follows --compilation-config
    quantization: str | None = None
    window: int | None = None
    torchair_mode: str = "ge"
    strict: bool = False
    audit: int | None = None  # every how many rounds of a bucket

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        known = [field.name for field in fields(Options)]
        if unknown := [name for name in given or {} if name not in known]:
            raise ValueError(f"speculator_options has no option {unknown[0]!r}. The options are {', '.join(known)}.")
        return Options(**given or {})

    def __post_init__(self) -> None:
        buckets = self.buckets
        if buckets is not None and not (isinstance(buckets, list | tuple) and buckets and all(map(_is_count, buckets))):
            raise ValueError(
                f"speculator_options.buckets must list positive request counts, such as [1, 2, 8], not {buckets!r}."
            )
        if self.window is not None and not _is_count(self.window):
            raise ValueError(f"speculator_options.window must be a positive number of tokens, not {self.window!r}.")
        if self.window is not None and self.window > MAX_WINDOW:
            raise ValueError(
                f"speculator_options.window is {self.window}, and its limit is {MAX_WINDOW}. "
                "Leave it out to attend to the whole context."
            )
        if self.audit is not None and not _is_count(self.audit):
            raise ValueError(f"speculator_options.audit must be a positive number of rounds, not {self.audit!r}.")
        if not isinstance(self.strict, bool):
            raise ValueError(f"speculator_options.strict must be true or false, not {self.strict!r}.")
        for name, choices in (("quantization", (None, "int8")), ("torchair_mode", ("ge", "npugraph_ex"))):
            if (value := getattr(self, name)) not in choices:
                allowed = " or ".join(repr(choice) for choice in choices if choice)
                raise ValueError(f"speculator_options.{name} must be {allowed}, not {value!r}.")
