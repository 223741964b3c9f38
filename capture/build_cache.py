"""Compiled files on disk, so that only the first start-up needs the compiler."""

import errno
import hashlib
import logging
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

from graph_proposer.capture.private_folders import is_exposed, make_private, scratch_folder, sweep

logger = logging.getLogger("vllm.graph_proposer")

Loaded = TypeVar("Loaded")
# A compiler reports a full disk only as text.
_NO_ROOM = {os.strerror(code): code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)} | {
    "File size limit exceeded": errno.EFBIG
}


def compiler() -> str:
    name = os.environ.get("CXX", "g++")
    if shutil.which(name) is None:
        raise RuntimeError(
            f"The inductor backend needs a C++ compiler, and {name!r} was not found. "
            "Install g++, point CXX at a compiler, or choose the eager backend."
        )
    return name


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "graph-proposer")
    return Path(os.environ.get("GRAPH_PROPOSER_CACHE_DIR") or default).resolve()


def cached_build(what: str, source: str, build: Callable[[Path], object], load: Callable[[Path], Loaded]) -> Loaded:
    """Returns `load(folder)`, for the files that `build(folder)` makes. The files may be gone once `load` returns.

    `source` must say all that the files depend on, apart from torch and the CPU. An entry's name holds the digest of
    its files, so a damaged entry is seen and built again. An entry appears by one rename, so ranks may build at once.
    """
    key = hashlib.sha256("\n".join([torch.__version__, _processor(), source]).encode()).hexdigest()[:32]
    folder = _open_cache()
    if folder and (entry := _find(folder, key)):
        logger.info("graph-proposer found %s in the compile cache, %s.", what, folder)
        try:
            return load(entry)
        except (OSError, RuntimeError) as error:  # as when the system's libraries have changed since
            logger.warning("graph-proposer cannot load %s, and removes it: %s", entry, error)
            shutil.rmtree(entry, ignore_errors=True)
    logger.info("graph-proposer compiles %s: not in the compile cache.", what)
    folder = _if_writable(folder)
    with _workshop(folder) as scratch:
        entry = scratch / "entry"
        entry.mkdir()
        build(entry)
        loaded = load(entry)  # first, so that what cannot be loaded is never kept
        if folder:
            _publish(entry, folder / f"{key}-{_digest(entry)}")
        return loaded


@contextmanager
def private_inductor_cache() -> Iterator[None]:
    """Points Inductor's own cache at a private folder. Its default is a predictable one, which any user can make."""
    folder = _if_writable(_open_cache())
    with _workshop(folder) as scratch:
        kept = (folder or scratch) / "inductor"
        kept.mkdir(mode=0o700, exist_ok=True)
        if is_exposed(kept):  # from a time when the cache was open to others
            kept = scratch
        with _plain_name(kept) as name, _environment(TORCHINDUCTOR_CACHE_DIR=name):
            yield


@cache
def _processor() -> str:
    """Describes this CPU. Code is built for its instructions, and a home folder may be shared between machines."""
    return f"{platform.machine()} {sorted(torch.cpu.get_capabilities().items())}"


def _digest(entry: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(entry.iterdir()))).hexdigest()[:16]


def _open_cache() -> Path | None:
    """Returns the cache folder, or None if another user can write to it or it cannot be made."""
    folder = cache_folder()
    sweep(Path(tempfile.gettempdir()))
    try:
        with _naming_a_full_disk(folder):
            make_private(folder)
            sweep(folder)
    except OSError as error:
        if error.errno in _NO_ROOM.values():
            raise
        _warn_of_no_cache(folder, str(error))
        return None
    return folder


def _if_writable(folder: Path | None) -> Path | None:
    if folder and not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
        _warn_of_no_cache(folder, "this user cannot write there")
        return None
    return folder


@cache  # once is enough
def _warn_of_no_cache(folder: Path, why: str) -> None:
    logger.warning(
        "Cannot write compiled graphs to %s (%s), so graph-proposer builds them in a private folder at every start. "
        "Set GRAPH_PROPOSER_CACHE_DIR to a folder that only this user can write.",
        folder,
        why,
    )


def _find(folder: Path, key: str) -> Path | None:
    for entry in folder.glob(f"{key}-*"):
        with suppress(OSError):
            # Anyone can compute a digest, and the folder may once have been open to others.
            if any(map(is_exposed, [entry, *entry.iterdir()])):
                logger.warning("graph-proposer ignores %s, because another user owns or can write it.", entry)
            elif entry.name == f"{key}-{_digest(entry)}":
                return entry
        shutil.rmtree(entry, ignore_errors=True)
    return None


def _publish(entry: Path, name: Path) -> None:
    # This overrides the umask. The cache folder's mode alone decides who reads, so an image can serve as another user.
    for path in [entry, *entry.iterdir()]:
        path.chmod(0o755)
    try:
        entry.rename(name)
    except OSError:
        if not name.exists():  # else another rank was first
            raise


@contextmanager
def _workshop(folder: Path | None) -> Iterator[Path]:
    """Yields a scratch folder for all that Inductor and the compiler write. It is in the cache, if there is one."""
    parent = folder or Path(tempfile.gettempdir()).resolve()
    with (
        _naming_a_full_disk(parent),
        scratch_folder(parent) as scratch,
        _plain_name(scratch) as name,
        # LANGUAGE keeps the compiler's messages in English, for _NO_ROOM.
        _environment(TMPDIR=name, TORCHINDUCTOR_CACHE_DIR=name, LANGUAGE="C"),
    ):
        yield scratch


@contextmanager
def _plain_name(folder: Path) -> Iterator[str]:
    """Yields a name for the folder with no space or quote, since Inductor puts paths into command lines unquoted."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield str(folder) if shlex.quote(str(folder)) == str(folder) else f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    # Inductor itself points TRITON_CACHE_DIR into its folder, unless it is set.
    before = {name: os.environ.get(name) for name in (*values, "TRITON_CACHE_DIR")}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for text, code in _NO_ROOM.items():
            if text in str(error):
                cure = "Make room there, or set GRAPH_PROPOSER_CACHE_DIR."
                raise OSError(code, f"Cannot write compiled graphs to {folder} ({text}). {cure}") from error
        raise
