"""Folders that no other user can write. A compiled file is code, so whoever can replace it runs as the server."""

import fcntl
import grp
import os
import pwd
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_SCRATCH = "graph-proposer-build-"


def _is_trusted_group(gid: int) -> bool:
    """Whether the group is root's, or the private one that many systems give each user and let write by default."""
    with suppress(KeyError):
        group = grp.getgrgid(gid)
        user = pwd.getpwuid(os.geteuid()).pw_name
        return (gid == 0 or group.gr_name == user) and set(group.gr_mem) <= {user, "root"}
    return False


def is_exposed(path: Path, *, as_parent: bool = False) -> bool:
    """Whether anyone but this user and root can change the path or, `as_parent`, replace what we own inside it."""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return False
    status = path.lstat()
    if status.st_uid not in (0, os.geteuid()):
        return True
    if as_parent and status.st_mode & stat.S_ISVTX:  # as in /tmp: only its owner can rename an entry
        return False
    if status.st_mode & stat.S_IWGRP and not _is_trusted_group(status.st_gid):
        return True
    return bool(status.st_mode & stat.S_IWOTH)


def make_private(folder: Path) -> None:
    """Creates what is missing of a resolved path. Raises if another user could put files in it."""
    for path in [*reversed(folder.parents), folder]:
        if not path.is_dir():
            path.mkdir(mode=0o700, exist_ok=True)
        if is_exposed(path, as_parent=path != folder):
            raise PermissionError(f"another user owns or can write {path}")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder, and removes it afterwards. Meanwhile it is locked, unless the process is killed."""
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
        try:
            try:
                lock = (folder / "lock").open("a")
            except FileNotFoundError:  # another rank swept it before it was locked
                continue
            with lock:
                with suppress(OSError):  # where a file system has no locks, nothing is swept either
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if _is_current(lock):
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def sweep(parent: Path) -> None:
    """Removes this user's scratch folders that no live process holds."""
    for folder in parent.glob(f"{_SCRATCH}*"):
        with suppress(OSError):
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                with (folder / "lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_current(lock):
                        shutil.rmtree(folder)


def _is_current(lock: IO[str]) -> bool:
    """Returns whether the open file is still at its path. A sweep may unlink a lock, and a rank then make another."""
    try:
        return os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except FileNotFoundError:
        return False
