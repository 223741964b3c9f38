"""Lists and sizes in a message."""

from collections.abc import Iterable


def some(names: Iterable[str]) -> str:
    """Returns the first few names. They are quoted, since a checkpoint's author chose them."""
    quoted = list(map(repr, names))
    return ", ".join(quoted[:4]) + (f" and {len(quoted) - 4} more" if len(quoted) > 4 else "")


def size(nbytes: int) -> str:
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB") if nbytes >= 2**20 else (2**10, "KiB")
    return f"{nbytes / unit:.1f} {name}"
