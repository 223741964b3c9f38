"""Records as people keep them, through `graph-proposer shortlist`, which shows what it took for an answer."""

import gzip
import json
import re
from pathlib import Path

import pytest

from graph_proposer.cli import main
from graph_proposer.serving.shortlist import read_shortlist
from tests.product.tiny_tokenizer import WORDS, save_tokenizer, write

ALWAYS = 5  # the special, added and byte tokens
# The question's word is the commoner, so the answer's comes first only if it is taken for an answer.
Q, A = "asked asked", "你好"
USER, ASSISTANT = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
COMPLETION = {"id": "w1", "model": "w2", "choices": [{"index": 0, "message": ASSISTANT, "finish_reason": "w3"}]}
OUTPUT = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": A}]}]
CALL = {"id": "w1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"x": f" {A} "})}}
SHAPES = {
    "openai": {"messages": [{"role": "user", "content": [{"type": "text", "text": Q}, {"type": "image"}]}, ASSISTANT]},
    "only the messages": [USER, ASSISTANT],
    "a tool call with escapes": {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}]},
    "sharegpt": {"id": 1, "conversations": [{"from": "human", "value": Q}, {"from": "GPT ", "value": A}]},
    "lmsys": {"model": "w1", "conversation": [USER, ASSISTANT]},
    "alpaca": {"instruction": Q, "input": "", "output": A},
    "verl": {"prompt": [USER], "response": A},
    "a response beside the messages": {"messages": [USER], "response": A},
    "a log of calls": {"request": {"model": "w1", "messages": [USER]}, "response": COMPLETION},
    "responses api": {"request": {"model": "w1", "input": [USER]}, "response": {"output": OUTPUT}},
    "openai preferences": {"input": {"messages": [USER]}, "preferred_output": [ASSISTANT]},
    "trl": {"prompt": Q, "completion": A},
    "trl chats": {"prompt": [USER], "completion": [ASSISTANT]},
    "trl steps": {"prompt": Q, "completions": [A], "labels": [True]},
    "trl preferences": {"prompt": Q, "chosen": A, "rejected": A},
    "trl implicit prompt": {"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT]},
    "mt-bench": {"question_id": 1, "turns": ["", Q], "reference": [A]},
    "mt-bench answers": {"turns": [Q], "choices": [{"index": 0, "turns": [A]}]},
    "math": {"problem": Q, "solution": A, "answer": 2},
    "humaneval": {"task_id": "w1", "prompt": Q, "canonical_solution": A},
    "mbpp": {"text": Q, "code": A},
    "empty columns": {"messages": None, "prompt": Q, "response": A, "answer": None},
}
RECORD = json.dumps({"prompt": Q, "response": A})  # with the Chinese escaped
FILES = {
    "windows.JSONL": f"\ufeff{RECORD}\r\n\r\n{RECORD}",
    "list.json": json.dumps([json.loads(RECORD)] * 2, indent=1),
    "lines.json": f"{RECORD}\n{RECORD}\n",
    "list.jsonl": f"[{RECORD}, {RECORD}]",
    "lines.log": f"\n{RECORD}\n{RECORD}\n",
    "list.txt": json.dumps([json.loads(RECORD)], indent=1),
    "lines.jsonl.gz": gzip.compress(RECORD.encode()),
    "lines.log.gz": gzip.compress(RECORD.encode()),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(WORDS, folder)
    return str(folder)


@pytest.fixture
def top(model, tmp_path, monkeypatch):
    """The words that the command ranks first in the files."""
    monkeypatch.chdir(tmp_path)

    def run(count, *paths):
        main(["shortlist", model, *map(str, paths), "--size", str(ALWAYS + count), "--output", "list"])
        return [WORDS[token] for token in read_shortlist(Path("list"), 128)[ALWAYS - 1 : -1]]

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_the_answer_and_the_question_of_each_shape(top, shape):
    path = write("a.jsonl", json.dumps(SHAPES[shape]))
    assert (top(1, path), top(2, path)) == ([A], [A, "asked"])


def test_a_batch_file_with_its_results(top):
    request = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [USER]}}
    result = {"custom_id": "a", "response": {"status_code": 200, "body": COMPLETION}, "error": None}
    paths = write("in.jsonl", json.dumps(request)), write("out.jsonl", json.dumps(result))
    assert (top(1, *paths), top(2, *paths)) == ([A], [A, "asked"])


@pytest.mark.parametrize("name", FILES)
def test_records_under_any_name(top, name):
    path = write(name, FILES[name])
    assert (top(1, path), top(2, path)) == ([A], [A, "asked"])


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{},\n{}]"])
def test_records_that_span_many_reads(top, capsys, form):
    """Each record is larger than the reader's buffer, which ends inside escapes, strings and numbers."""
    record = json.dumps({"scores": [1.25e-7, True, None] * 9_000, "response": f"{A} " * 30_000})
    assert top(1, write("a.json", form.format(record, record))) == [A]
    assert "Read 60,000 tokens, 1 of them distinct" in capsys.readouterr().out


@pytest.mark.parametrize("start", ["[1] ", '"Yes," ', "{braces} "])
def test_prose_that_starts_a_little_like_json(top, start):
    assert top(1, write("a.txt", f"{start} {A}")) == [A]


def test_a_record_that_is_not_read_is_counted_and_named(top, capsys):
    failed = {"custom_id": "a", "response": {"status_code": 400, "body": {"message": "w1"}}}
    embedding = {"custom_id": "b", "url": "/v1/embeddings", "body": {"input": "w1"}}
    others = [failed, embedding, {"text": " "}, "\ud83d", {"messages": ["w1"]}, *[{"words": "w1"}] * 7]
    assert top(1, write("a.jsonl", "\n".join([RECORD, *map(json.dumps, others)]))) == [A]
    assert re.search(
        "'a.jsonl': Left out 12 of the records. At line 2: its request failed. At line 3: its endpoint .* "
        "At line 4: it has no text. At line 5: .* surrogate .* At line 6: it has a message without .* "
        "At line 7, line 8, line 9, line 10, line 11 and 2 more: it has no field",
        capsys.readouterr().out,
    )


def test_a_stray_record_in_prose_is_named(top, capsys):
    assert top(1, write("a.txt", f"{'世界 ' * 50}\nINFO {RECORD}\n")) == ["世界"]
    assert "At line 2: it has JSON amid plain text" in capsys.readouterr().out


def test_a_long_line_reaches_the_tokenizer_in_pieces(top, capsys, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    sizes = []
    encode = PreTrainedTokenizerFast._encode_plus

    def watched(tokenizer, text, *args, **kwargs):
        sizes.append(len("".join(text)))
        return encode(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", watched)
    assert top(1, write("a.txt", "asked " * 50_000)) == ["asked"]
    assert "Read 50,000 tokens, 1 of them distinct" in capsys.readouterr().out
    assert max(sizes) <= 20_000


@pytest.mark.parametrize(("name", "start"), [("a.txt.gz", b"ok\n"), ("a.jsonl.gz", b'"ok"\n{"text": "')])
def test_a_line_of_two_gigabytes(top, capsys, name, start):
    write(name, gzip.compress(start) + gzip.compress(b"a" * 2**20) * 2**11)
    with pytest.raises(SystemExit, match="1"):
        top(1, name)
    assert "line 2 is longer than the limit of 64 Mi characters" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "it holds no text"),
        ("a.txt", "ok\n你好".encode("gbk"), "line 2 is not text in UTF-8"),
        ("a.txt", "ok".encode("utf-16-le"), "line 1 has a zero byte"),
        ("a.log", f"started\nINFO {RECORD}\n", "it mixes JSON, as on line 2, with other text"),
        ("a.csv", "prompt,response\nw1,w2\n", "it is a table"),
        ("a.jsonl", '"ok"\n\n{"text": \n', "line 3 is not JSON"),
        ("a.jsonl", '{"words": "ok"}', "it holds no text. .* line 1: it has no field"),
        ("a.json", '["ok",\n"cut"', "line 2 is not JSON"),
        ("a.jsonl.gz", gzip.compress(RECORD.encode())[:-9], "ended before"),
        ("a.jsonl.gz", RECORD, "Not a gzipped file"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_bad_file(top, capsys, name, content, message):
    with pytest.raises(SystemExit, match="1"):
        top(1, write(name, content))
    assert re.search(f"Cannot read '{name}': .*{message}", capsys.readouterr().err)
