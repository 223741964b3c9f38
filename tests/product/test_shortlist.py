"""`graph-proposer shortlist`, the texts that it reads and the file that it writes."""

import json
import re
from pathlib import Path

import pytest
import torch

from graph_proposer.cli import main
from graph_proposer.cli.texts import Message, read_texts
from graph_proposer.shortlist import read_shortlist

WORDS = ["<s>", "</s>", "<unk>", "<0x41>", *(f"w{index}" for index in range(90)), "你好", "世界", 'a"b', "asked"]
ID = {word: index for index, word in enumerate(WORDS)}


def save_tokenizer(words, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tokenizer(WORDS, "model")


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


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


PARTS = [{"type": "text", "text": "问"}, {"type": "image_url"}]
CHATS = [
    {"messages": [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "答"}]},
    {"id": 1, "conversations": [{"from": "human", "value": "问"}, {"from": "gpt", "value": "答"}]},
    {"instruction": "问", "input": "", "output": "答"},
    {"prompt": "问", "completion": "答"},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.json", json.dumps(CHATS, indent=1)), ("A.JSONL", "\ufeff" + "\r\n\r\n".join(map(json.dumps, CHATS)))],
    ids=["json", "jsonl"],
)
def test_each_form_of_a_chat(tmp_path, name, content):
    expected = [Message("user", "问"), Message("assistant", "答")]
    assert list(read_texts(write(tmp_path / name, content), by_line=False)) == [expected] * len(CHATS)


def test_plain_text_by_line_or_in_passages(tmp_path):
    content = "def f():\n    pass\n\n" * 200
    path = write(tmp_path / "a.py", content.replace("\n", "\r\n"))
    passages = [message.content for (message,) in read_texts(path, by_line=False)]
    assert "".join(passages) == content and len(passages) == 4 and all(each.startswith("def") for each in passages)
    assert [message.content for (message,) in read_texts(path, by_line=True)] == ["def f():", "pass"] * 200


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "it holds no text"),
        ("a.txt", "ok\n你好".encode("gbk"), "line 2 is not text in UTF-8"),
        ("a.txt", "ok".encode("utf-16-le"), "line 1 has a zero byte"),
        ("a.jsonl", '"ok"\n\n{"text": \n', "line 3 is not JSON"),
        ("a.jsonl", '{"body": "ok"}', "line 1 has no list under messages"),
        ("a.jsonl", '{"text": 5}', "line 1 has 5 where text belongs"),
        ("a.jsonl", '"\\ud83d"', "line 1 has half of a surrogate pair"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="nested"),
        ("a.json", '"a"\n"b"', r"line 2 is not JSON .* ends in \.jsonl"),
        ("a.json", '["ok", {"messages": ["hi"]}]', "record 2 has a message without"),
    ],
)
def test_a_bad_text(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}': .*{message}"):
        list(read_texts(write(tmp_path / name, content), by_line=False))
