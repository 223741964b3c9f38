"""The compile cache: what it trusts, what it leaves behind, and a disk with no room."""

import errno
import fcntl
import logging
import os
import shutil
import signal
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from graph_proposer.capture import build_cache, private_folders
from graph_proposer.capture.backend import create_backend
from graph_proposer.kernels.cpu import build as cpu_build
from tests.support.capture_inputs import Inputs
from tests.support.full_disk import full_disk

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPH_PROPOSER_CACHE_DIR", str(tmp_path / "home" / "Zoë's cache"))
    return tmp_path / "home" / "Zoë's cache"


@pytest.fixture(autouse=True)
def temporary(monkeypatch, tmp_path):
    """Stands for the shared temporary folder, which every test must leave as it was."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "tmp"))
    yield tmp_path / "tmp"
    assert not list((tmp_path / "tmp").iterdir())


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(build_cache.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(build_cache.logger, "propagate", False)
    caplog.set_level(logging.INFO, build_cache.logger.name)
    return caplog


def builds(source="graph", meanwhile=lambda entry: None):
    """Whether the build ran, rather than the cache hit."""
    ran = []

    def build(entry):
        ran.append(meanwhile(entry))
        (entry / "code").write_text("code")

    assert build_cache.cached_build("a graph", source, build, lambda entry: (entry / "code").read_text()) == "code"
    return bool(ran)


def test_a_build_is_cached_until_something_changes(folder, monkeypatch, log):
    assert builds() and not builds()
    assert ["not in the compile cache" in line for line in log.messages] == [True, False] and str(folder) in log.text
    next(folder.glob("*/code")).write_text("cod")
    assert builds() and not builds()
    assert builds("another graph")
    monkeypatch.setattr(torch, "__version__", "99")
    assert builds()
    monkeypatch.setattr(build_cache, "_processor", lambda: "another CPU")
    assert builds()


def test_an_entry_that_no_longer_loads_is_built_again(folder, log):
    assert builds()
    load = Mock(side_effect=[OSError("libgomp.so.1 has moved"), "new code"])
    assert build_cache.cached_build("a graph", "graph", lambda entry: (entry / "new").touch(), load) == "new code"
    assert "libgomp.so.1 has moved" in log.text and [path.name for path in folder.glob("*/*")] == ["new"]


def test_a_new_cache_is_private_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        assert builds() and not builds()
    finally:
        os.umask(before)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("mode", [0o755, 0o555], ids=oct)
def test_a_cache_that_others_only_read_is_used_and_keeps_its_mode(folder, mode):
    assert builds()
    folder.chmod(mode)
    assert not builds() and stat.S_IMODE(folder.stat().st_mode) == mode


@pytest.mark.parametrize("trusted", [True, False])
def test_a_group_may_write_only_if_it_is_the_users_own(folder, monkeypatch, trusted):
    assert builds()
    folder.chmod(0o775)
    user = private_folders.pwd.getpwuid(os.geteuid()).pw_name
    group = private_folders.grp.struct_group((user, "x", 0, [] if trusted else ["a colleague"]))
    monkeypatch.setattr(private_folders.grp, "getgrgid", lambda gid: group)
    assert builds() != trusted


EXPOSURES = [
    pytest.param(lambda path: path.chmod(0o777), id="writable"),
    pytest.param(lambda path: os.chown(path, NOBODY, -1), id="given away", marks=needs_root),
]


@pytest.mark.parametrize("expose", EXPOSURES)
@pytest.mark.parametrize("which", [".", ".."])
def test_a_cache_that_another_user_can_write_is_ignored(folder, temporary, log, expose, which):
    assert builds()
    before, exposed, places = list(folder.iterdir()), (folder / which).resolve(), []
    expose(exposed)
    assert builds(meanwhile=lambda entry: places.append((entry.parents[1], stat.S_IMODE(entry.parent.stat().st_mode))))
    assert places == [(temporary, 0o700)] and list(folder.iterdir()) == before
    assert f"another user owns or can write {exposed})" in log.text


def test_a_sticky_folder_is_a_safe_parent_but_no_cache(folder):
    assert builds()
    folder.parent.chmod(0o1777)
    assert not builds()
    folder.chmod(0o1777)
    assert builds()


@pytest.mark.parametrize("expose", EXPOSURES)
@pytest.mark.parametrize("pattern", ["*", "*/code"])
def test_an_entry_that_another_user_can_write_is_built_again(folder, log, expose, pattern):
    assert builds()
    expose(next(folder.glob(pattern)))
    assert builds() and not builds() and "graph-proposer ignores" in log.text


def test_a_read_only_cache_serves_what_it_has_and_the_rest_is_built_privately(folder, monkeypatch, log):
    assert builds()
    monkeypatch.setattr(os, "access", lambda *args, **kwargs: False)  # no mode stops root
    assert not builds() and "Cannot write" not in log.text
    assert builds("another graph") and len(list(folder.iterdir())) == 1 and "Cannot write" in log.text


def test_a_cache_that_cannot_be_made_names_the_setting(folder, log):
    folder.parent.touch()
    assert builds() and "Set GRAPH_PROPOSER_CACHE_DIR" in log.text


def test_ranks_build_at_once(folder, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # threads stand for processes, which each have their own
    all_building = threading.Barrier(4, timeout=30)
    with ThreadPoolExecutor(4) as ranks:
        assert all(ranks.map(lambda _: builds(meanwhile=lambda entry: all_building.wait()), range(4)))
    assert len(list(folder.iterdir())) == 1 and not builds()


def replace_the_first_lock_file(monkeypatch, held):
    """Just before the first lock is taken, one rank's sweep unlinks its file, and another rank locks a new one."""
    flock = fcntl.flock

    def late_flock(lock, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        path = Path(lock.name)
        path.unlink()
        flock(held.enter_context(path.open("a")), fcntl.LOCK_EX)
        flock(lock, operation)

    monkeypatch.setattr(fcntl, "flock", late_flock)


def test_a_sweep_with_a_stale_lock_leaves_a_live_folder(tmp_path, monkeypatch):
    live = tmp_path / "graph-proposer-build-live"
    live.mkdir()
    with ExitStack() as held:
        replace_the_first_lock_file(monkeypatch, held)
        private_folders.sweep(tmp_path)
    assert live.exists()


def test_a_build_with_a_stale_lock_moves_to_a_folder_that_it_holds(tmp_path, monkeypatch):
    with ExitStack() as held:
        replace_the_first_lock_file(monkeypatch, held)
        with private_folders.scratch_folder(tmp_path) as scratch:
            held.close()
            private_folders.sweep(tmp_path)
            assert scratch.exists()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", [0o700, 0o777], ids=["in the cache", "in the temporary folder"])
def test_the_next_start_sweeps_what_a_killed_one_left(folder, tmp_path, mode):
    assert builds()
    folder.chmod(mode)
    if not (child := os.fork()):
        try:
            builds("another graph", lambda entry: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    (left,) = tmp_path.rglob("graph-proposer-build-*")
    builds()
    assert not left.exists()


def build_kernels(monkeypatch, tmp_path, source):
    (tmp_path / "operators.cpp").write_text(source)
    monkeypatch.setattr(cpu_build, "_HERE", tmp_path)
    cpu_build.cpu_kernels.__wrapped__()


def test_a_full_disk_is_not_blamed_on_the_compiler(folder, monkeypatch, tmp_path):
    with pytest.raises(RuntimeError, match="C\\+\\+20 and OpenMP"):
        build_kernels(monkeypatch, tmp_path, "not C++")
    with pytest.raises(OSError, match=f"Cannot write compiled graphs to {folder} \\(File") as raised, full_disk(2048):
        build_kernels(monkeypatch, tmp_path, "int table[4096] = {1};")
    assert raised.value.errno == errno.EFBIG and not list(folder.iterdir())


def test_a_disk_that_is_already_full_is_named(folder, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "mkdir", full)
    with pytest.raises(OSError, match=f"{folder} \\(No space left on device\\)"):
        builds()


@pytest.mark.slow
def test_inductor_outlives_a_full_disk_and_then_serves_other_weights_with_no_compiler(folder, monkeypatch):
    buffers, backend = Inputs(torch.ones(2)), create_backend("inductor")
    first, second = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])

    def capture(weight):
        return backend.capture(lambda inputs, _: (inputs.x * weight,), buffers, [])

    with pytest.raises(OSError, match=f"Cannot write compiled graphs to {folder} \\(File"), full_disk(2048):
        capture(first)
    replays = [capture(first)]
    assert [path.name for path in folder.glob("*/*")] == ["graph.so"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    replays.append(capture(second))
    shutil.rmtree(folder)  # which is safe under a live server
    first.add_(10)  # borrowed, not copied
    assert [replay([])[0].tolist() for replay in replays] == [[11, 12], [3, 4]]
