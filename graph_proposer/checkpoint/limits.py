"""Limits far above any real checkpoint, so that a damaged file is refused before it costs time or memory."""

import json
import re
from pathlib import Path
from typing import Any

from graph_proposer.checkpoint.wording import size

MAX_CONFIG_BYTES, MAX_INDEX_BYTES, MAX_NESTING = 16 * 2**20, 64 * 2**20, 32
MAX_JSON_ITEMS = 2_000_000  # each costs about 100 bytes once it is parsed, however short its text
MAX_NUMBER = 2**31 - 1
# Counts that transformers, or we, make a list of. The first pattern that matches a key holds.
_MAX_COUNTS = {
    r"(mtp_num_hidden|num_nextn_predict|num_mtp)_(layers|modules)": 64,
    r"(\w+_)?(n|num)_(\w+_)?(layers?|hidden_states)": 4096,
    r"(n_routed|moe_num|num)_experts": 8192,
    r"num_labels": 100_000,
}


class PastLimit(ValueError):
    """vLLM must not read such a file either: it has no limits of its own."""


def read_json(path: Path, max_bytes: int) -> dict[str, Any]:
    name = repr(str(path))
    if (length := path.stat().st_size) > max_bytes:
        raise PastLimit(f"{name} has {size(length)}, and the limit is {size(max_bytes)}.")
    text = path.read_bytes()
    if sum(map(text.count, b",[{")) > MAX_JSON_ITEMS:
        raise PastLimit(f"{name} has more items than the limit of {MAX_JSON_ITEMS:,}.")
    too_deep = PastLimit(f"{name} is nested deeper than the limit of {MAX_NESTING}.")
    try:
        content = json.loads(text.decode())  # as strictly as vLLM will
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{name} is not JSON in UTF-8 without a byte order mark: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{name} does not hold a JSON object.")

    level: list[Any] = [content]
    for _ in range(MAX_NESTING):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return content


def check_counts(name: str, config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            check_counts(name, value)
        elif isinstance(value, int) and value > min(_MAX_COUNTS.values()):
            limit = next((limit for keys, limit in _MAX_COUNTS.items() if re.fullmatch(keys, str(key)[:80])), value)
            if value > limit:
                raise PastLimit(f"The config of {name!r} has {key!r} of {value}, and the limit is {limit}.")
