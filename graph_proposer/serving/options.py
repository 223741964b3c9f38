"""`speculator_options` in `--speculative-config`.

vLLM passes them on as they were typed, so from a dotted flag or YAML a number, a list or a null may come as text.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

MAX_WINDOW = 2**31 - 1  # lengths are int32
DEFAULT_MATCH, MAX_MATCH = 4, 64  # tokens, for lookup
_PARTS_OF_LOOKUP = {"head_steps", "history"}  # either turns lookup on


def _no_bool(value: object) -> object:
    if isinstance(value, bool):  # pydantic would count true as 1
        raise ValueError
    return value


def _as_match(value: object) -> object:
    return {"true": DEFAULT_MATCH, "false": None}.get(str(value).strip().lower(), value)


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return value.strip("[]").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


_Count = Annotated[int, BeforeValidator(_no_bool), Field(gt=0)]
_Counts = Annotated[list[_Count], BeforeValidator(_as_list), Field(min_length=1)]
_any_case = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Options(BaseModel):
    """Each description ends the sentence "speculator_options.NAME must ..."."""

    model_config = ConfigDict(frozen=True)

    backend: Annotated[str, _any_case] = Field(default="auto", description="be the name of a backend")
    # None follows --compilation-config.
    buckets: _Counts | None = Field(default=None, description="list positive request counts, such as [1, 2, 8]")
    quantization: Annotated[Literal["int8"] | None, _any_case] = Field(default=None, description="be 'int8'")
    window: _Count | None = Field(default=None, le=MAX_WINDOW, description="be a positive number of tokens")
    torchair_mode: Annotated[Literal["ge", "npugraph_ex"], _any_case] = Field(
        default="ge", description="be 'ge' or 'npugraph_ex'"
    )
    strict: bool = Field(default=False, description="be true or false")
    # One round in so many is audited, for each bucket.
    audit: _Count | None = Field(default=None, description="be a positive number of rounds")
    control_rounds: bool = Field(default=True, description="be true or false")
    check_checkpoint: bool = Field(default=True, description="be true or false")
    lookup: Annotated[Annotated[int, Field(gt=0, le=MAX_MATCH)] | None, BeforeValidator(_as_match)] = Field(
        default=None, description="be true, false or the shortest match that counts, in tokens"
    )
    head_steps: _Count | None = Field(default=None, description="be a positive number of steps")  # None is k
    history: Annotated[Literal["scoped", "shared"] | None, _any_case] = Field(
        default=None, description="be 'scoped' or 'shared'"
    )
    shortlist: Path | None = Field(default=None, description="be the path of a file of token ids")

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> "Options":
        known, values = Options.model_fields, dict[str, Any]()
        for typed, value in (given or {}).items():
            name = str(typed).replace("-", "_")
            if name not in known:
                raise ValueError(f"speculator_options has no option {typed!r}. The options are {', '.join(known)}.")
            if name in values:
                raise ValueError(f"speculator_options.{name} is given twice, with a hyphen and with an underscore.")
            if str(value).lower() not in ("none", "null"):  # which leave the default
                values[name] = value
        for name in sorted(values.keys() & _PARTS_OF_LOOKUP):
            if _as_match(values.setdefault("lookup", True)) is None:
                raise ValueError(f"speculator_options.{name} needs lookup, which is set to false. Remove one of them.")
        try:
            return Options.model_validate(values)
        except ValidationError as errors:
            error = errors.errors()[0]
        name = str(error["loc"][0])
        if limit := error.get("ctx", {}).get("le"):
            raise ValueError(f"speculator_options.{name} is {values[name]}, and its limit is {limit}.")
        raise ValueError(f"speculator_options.{name} must {known[name].description}, not {values[name]!r}.")
