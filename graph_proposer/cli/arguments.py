"""Checks of the arguments that the measuring commands share, so that none fails after minutes of work."""

import argparse
from importlib.util import find_spec
from pathlib import Path


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def check_output(path: Path | None) -> None:
    if path and (not path.parent.is_dir() or path.is_dir()):
        raise ValueError(f"Cannot write {str(path)!r}: name a file in a folder that exists.")


def check_chart(path: Path | None) -> None:
    if path and (path.suffix.lower() not in (".svg", ".png") or find_spec("matplotlib") is None):
        raise ValueError("--chart needs a name that ends in .svg or .png, and matplotlib installed.")
    check_output(path)
