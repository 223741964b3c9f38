"""What holds for every command: a failed write loses nothing, and Ctrl-C or a bad flag gives one line."""

import os
import subprocess
import sys
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  Its first import writes a cache, which a full disk would truncate.
import pytest

from graph_proposer.cli import bench, main
from graph_proposer.cli.bench.report import Case
from graph_proposer.cli.bench.timing import Timing
from graph_proposer.cli.tune.output import draw
from tests.product.contenders import contender, result_of
from tests.product.tiny_tokenizer import WORDS, save_tokenizer, write
from tests.support.full_disk import full_disk

SHORTLIST = ["shortlist", "model", "a.txt", "--size", "90", "--output"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def measure_nothing(args, report):
        report.cases.append(Case("batch 1", {"eager": Timing.of([0.01])}, floor_ms=2))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "bench_bare", measure_nothing)
    save_tokenizer(WORDS, "model")
    write("a.txt", "w1")


@pytest.mark.parametrize("command", [SHORTLIST, ["bench", "--bare", "--json"], ["bench", "--bare", "--chart"]])
def test_a_failed_write_keeps_the_old_file(capsys, command):
    old = write("old.svg", "what was there")
    with pytest.raises(SystemExit, match="1"), full_disk(max_file_bytes=100):
        main([*command, "old.svg"])
    assert old.read_text() == "what was there"
    assert "Cannot write 'old.svg': File too large" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.txt", "model", "old.svg"]


def test_a_failed_write_leaves_no_stump_of_tunes_chart():
    result = result_of(contender([1, 1.9], {1: [10, 11]}))
    with pytest.raises(ValueError, match=r"Cannot write 'new\.png'"), full_disk(max_file_bytes=100):
        draw(result, Path("new.png"))
    assert sorted(os.listdir()) == ["a.txt", "model"]


def test_a_new_list_keeps_the_old_ones_links_and_permissions():
    write("real", "1").chmod(0o640)
    Path("link").symlink_to("real")
    main([*SHORTLIST, "link"])
    assert Path("link").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o640
    assert len(Path("real").read_text().splitlines()) == 91


def test_output_to_a_pipe():
    reading, writing = os.pipe()
    main([*SHORTLIST, f"/dev/fd/{writing}"])
    os.close(writing)
    with open(reading) as pipe:
        assert len(pipe.readlines()) == 91


@pytest.mark.parametrize("command", [["check", "T"], ["tune", "T", "--prompts", "a.txt"], ["bench"], [*SHORTLIST, "b"]])
def test_ctrl_c(monkeypatch, capsys, command):
    def interrupted(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"graph_proposer.cli.{command[0]}.run", interrupted)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        main(command)
    assert (stop.value.args, capsys.readouterr().err) == ((130,), "graph-proposer: Interrupted.\n")


def test_ctrl_c_while_torch_is_imported():
    script = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and signal.raise_signal(signal.SIGINT))
from graph_proposer.cli import main
main(["bench"])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (130, "graph-proposer: Interrupted.\n")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("tune T --prompts a.txt --temperature -1", "'-1' is not a number of 0 or more"),
        ("tune T --prompts a.txt --temperature nan", "'nan' is not a number of 0 or more"),
        ("tune T --prompts a.txt --max-loss nan", "'nan' is not a number from 0 to 100"),
        ("tune T --prompts a.svg --chart a.svg", "also uses that file"),
        ("bench --bare --json a.svg --chart a.svg", "also uses that file"),
    ],
)
def test_a_bad_argument(capsys, command, words):
    with pytest.raises(SystemExit):
        main(command.split())
    assert words in capsys.readouterr().err
