"""Compiled files on disk, so that only the first start-up pays for the compiler."""

import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch


def _compiler_name() -> str:
    return os.environ.get("CXX", "g++")


def has_compiler() -> bool:
    return shutil.which(_compiler_name()) is not None


def compiler() -> str:
    name = _compiler_name()
    if not has_compiler():
        raise RuntimeError(
            f"The inductor backend needs a C++ compiler, and {name!r} was not found. "
            "Install g++, point CXX at a compiler, or choose the eager backend."
        )
    return name


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graph-proposer")
    return Path(os.environ.get("GRAPH_PROPOSER_CACHE_DIR") or default)


@cache
def _processor() -> str:
    """Code is built for this CPU's instructions, and a home folder may be shared between machines."""
    return f"{platform.machine()} {sorted(torch.cpu.get_capabilities().items())}"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def cached_build(source: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build(path)` makes. `source` must say all that it depends on, apart from torch and the CPU.

    A file is named after its own digest, so a damaged one is seen and built again. It appears by one rename, so
    ranks may build at the same time.
    """
    key = hashlib.sha256("\n".join([torch.__version__, _processor(), source]).encode()).hexdigest()[:32]
    folder = cache_folder()
    for path in folder.glob(f"{key}-*{suffix}"):
        if path.stem == f"{key}-{_digest(path)}":
            return path
        path.unlink(missing_ok=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError as error:
        raise OSError(f"Cannot write compiled graphs to {folder} ({error}). Set GRAPH_PROPOSER_CACHE_DIR.") from None
    with scratch:
        built = Path(scratch.name, f"built{suffix}")
        build(built)
        return built.replace(folder / f"{key}-{_digest(built)}{suffix}")
