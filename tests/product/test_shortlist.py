"""`graph-proposer shortlist` and the file that it writes."""

import json
import re
from pathlib import Path

import pytest
import torch

from graph_proposer.cli import main
from graph_proposer.serving.shortlist import read_shortlist
from tests.product.tiny_tokenizer import ID, WORDS, save_tokenizer, write


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tokenizer(WORDS, "model")


def test_the_command_lists_what_answers_use(tokenizer, capsys):
    """Of an answer's five tokens, three are the commonest, one is the next and one is its own."""
    answers = [f'你好 你好 世界 a"b w{index}' for index in range(90)]
    chats = [[{"role": "user", "content": "asked " * 9}, {"role": "assistant", "content": each}] for each in answers]
    write("chats.jsonl", "".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    main(["shortlist", "model", "chats.jsonl", "--size", "8", "--output", "list.txt"])
    listed = ["<s>", "</s>", "<unk>", "<0x41>", "你好", "世界", 'a"b']
    assert read_shortlist(Path("list.txt"), 128, tokenizer) == [*map(ID.get, listed), len(WORDS)]
    assert re.search(r" 4 +0.0%\n +8 +80.0%  <- --size\n +16 +80.0%\n", capsys.readouterr().out)
    with pytest.raises(ValueError, match=r"made for another tokenizer\. It has token 0 as '<s>'"):
        read_shortlist(Path("list.txt"), 128, save_tokenizer(WORDS[::-1], "other"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model a.txt --size 4 --output list", "must be from 5"),
        ("model a.txt --size 100 --output list", "to 99"),
        ("model b.txt --size 9 --output list", "no file 'b.txt'"),
        ("model a.txt --size 9 --output ./a.txt", "is one of the texts"),
        ("model a.txt --size 9 --output list.pt", "SGLang"),
        ("model a.txt --size 9 --output absent/list", "a folder that exists"),
        ("model a.txt a.jsonl --size 9 --output list", "'a.jsonl': line 1 is not JSON"),
        (". a.txt --size 9 --output list", "tokenizer"),
    ],
)
def test_a_failed_command_names_the_cause_and_loses_nothing(tokenizer, capsys, arguments, message):
    kept = [write(name, "w1") for name in ("a.txt", "a.jsonl", "list")]
    with pytest.raises(SystemExit):
        main(["shortlist", *arguments.split()])
    assert message in capsys.readouterr().err and {path.read_text() for path in kept} == {"w1"}


@pytest.mark.parametrize("content", ["3\n1\n3", '\ufeff# mine\r\n\r\n 1 \r\n3\t"<0x41>"\r\n'])
def test_a_list_as_people_save_it(tokenizer, content):
    assert read_shortlist(write("list", content), 4, tokenizer) == [1, 3]


@pytest.mark.parametrize("ids", [[3, 1], torch.tensor([3, 1])], ids=["list", "tensor"])
def test_sglangs_token_maps(tmp_path, ids):
    torch.save(ids, tmp_path / "freq_32768.pt")
    assert read_shortlist(tmp_path / "freq_32768.pt", 4) == [1, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list", None, "No such file"),
        ("list", "# nothing\n", "lists no token"),
        ("list", "1\n2, 3\n", "line 2 is '2, 3'"),
        ("list", '1 "\\x"', "line 1"),
        ("list", "-1\n4", "2 of its ids, such as -1, are outside"),
        ("list", "1".encode("utf-16"), "not text in UTF-8"),
        ("list.pt", "1\n", "torch cannot load it"),
        ("list.pt", [Path("an object")], "as plain data"),
        ("list.pt", torch.ones(4, dtype=torch.bool), "flat list of whole numbers"),
    ],
)
def test_a_bad_list(tmp_path, name, content, message):
    if isinstance(content, str | bytes):
        write(tmp_path / name, content)
    elif content is not None:
        torch.save(content, tmp_path / name)
    with pytest.raises(ValueError, match=f"Cannot use the shortlist .*{message}"):
        read_shortlist(tmp_path / name, 4)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([1, 0, 1, 1]), "a mask of 0s and 1s"),
        ("1\n0\n1\n1\n", "a mask of 0s and 1s"),
        (torch.tensor([0, 0, 0, 2, 2, 3, 3]), "only 3 of its 7 numbers differ"),
        (torch.tensor([2]).expand(2**22), "more than the limit of 2,097,152 ids"),
        (torch.tensor([2]).expand(2**31), "more than the limit of 2,097,152 ids"),
        (torch.tensor([2]).expand(1, 2**31), "flat list"),
        (torch.tensor([2]).to_sparse(), "flat list"),
    ],
    ids=["mask", "plain mask", "d2t", "view", "huge view", "huge rows", "sparse"],
)
def test_numbers_that_are_no_list_of_ids(tmp_path, ids, message):
    if isinstance(ids, str):
        path = write(tmp_path / "list", ids)
    else:
        torch.save(ids, path := tmp_path / "list.pt")
    with pytest.raises(ValueError, match=message):
        read_shortlist(path, 4)


def test_the_file_shows_no_ranking(tokenizer):
    main(["shortlist", "model", str(write("a.txt", "w7 w7 w7 w2 w2 w5")), "--size", "8", "--output", "list"])
    ids = [int(line.split()[0]) for line in Path("list").read_text().splitlines()[1:]]
    assert ids == [0, 1, 2, 3, ID["w2"], ID["w5"], ID["w7"], len(WORDS)]
