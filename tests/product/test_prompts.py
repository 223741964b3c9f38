"""What `tune` takes from a file of prompts, and how the commands tell vLLM's flags from their own."""

import json
from collections import Counter

import pytest

from graph_proposer.cli import check, main
from graph_proposer.cli.records import read_records
from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.tune.prompts import read_prompts

QUESTIONS = ["Où est la gare ?", 'Say "hi", twice']
SHAREGPT = [{"conversations": [{"from": "human", "value": x}, {"from": "gpt", "value": "No."}]} for x in QUESTIONS]
FILES = {
    "plain.txt": "\n".join(QUESTIONS),
    "notepad.txt": "\ufeff" + "\r\n\r\n".join(QUESTIONS) + " \r\n",
    "records.jsonl": "\n".join(json.dumps({"prompt": x, "completion": "No."}) for x in QUESTIONS) + "\n\n",
    "sharegpt.json": json.dumps(SHAREGPT, indent=2),
}


@pytest.mark.parametrize("name", FILES)
def test_the_questions_without_their_answers(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    chats = [entry.request.body["messages"] for entry in read_prompts([tmp_path / name], 64).entries]
    assert chats == [[{"role": "user", "content": x}] for x in QUESTIONS]


def test_plain_text_by_line_or_in_passages(tmp_path):
    content = "def f():\n    pass\n\n" * 200
    (path := tmp_path / "a.py").write_bytes(content.replace("\n", "\r\n").encode())
    passages = [record.answers[0] for record in read_records(path, LeftOut(), by_line=False)]
    assert "".join(passages) == content and len(passages) == 4 and all(each.startswith("def") for each in passages)
    assert [record.answers for record in read_records(path, LeftOut(), by_line=True)] == [["def f():"], ["pass"]] * 200


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("record", "endpoint", "body"),
    [
        ({"messages": chat("Q", "A", "R", "B"), "seed": 1}, "CHAT", {"messages": chat("Q", "A", "R"), "seed": 1}),
        ({"prompt": chat("Q"), "seed": "a column"}, "CHAT", {"messages": chat("Q")}),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, "CHAT", {"messages": chat("Q")}),
        ({"question": "Q", "choices": ["a", "b"], "answer": 1}, "CHAT", {"messages": chat("Q\na\nb")}),
        ({"turns": [{"content": "Q"}]}, "CHAT", {"messages": chat("Q")}),
        ({"system": "S", "history": [["Q", "A"]], "query": "R"}, "CHAT", {"messages": [SYSTEM, *chat("Q", "A", "R")]}),
        (
            {"conversations": [{"from": "human", "value": "Q"}], "tools": '[{"name": "f"}]'},
            "CHAT",
            {"messages": chat("Q"), "tools": [{"type": "function", "function": {"name": "f"}}]},
        ),
        (
            {"messages": chat("Q", "A"), "extra_body": {"continue_final_message": True}},
            "CHAT",
            {"messages": chat("Q", "A"), "continue_final_message": True},
        ),
        ({"model": "M", "prompt": [1, 2]}, "COMPLETIONS", {"model": "M", "prompt": [1, 2]}),
        ({"model": "M", "prompt": "Q", "response": "A"}, "CHAT", {"messages": chat("Q")}),
        ({"model": "M", "input": "Q"}, "RESPONSES", {"model": "M", "input": "Q"}),
    ],
)
def test_the_request_that_a_record_stands_for(tmp_path, record, endpoint, body):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    (entry,) = read_prompts([tmp_path / "a.jsonl"], 64).entries
    assert (entry.request.endpoint.name, entry.request.body) == (endpoint, body)


def test_records_with_no_prompt_are_named_and_take_no_place_in_the_sample(tmp_path):
    records = [{"answer": "A"}] * 98 + [{"prompt": "<image>", "image": "a.jpg"}, {"prompt": "Q"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    sample = read_prompts([tmp_path / "a.jsonl"], 1)
    assert ([entry.place for entry in sample.entries], sample.num_left_out) == (["line 100"], 99)
    assert "line 5 and 93 more: it has only answers" in sample.what_was_left_out()
    assert "At line 99: its media are outside its messages" in sample.what_was_left_out()


def test_a_sample_comes_from_the_whole_file_and_repeats(tmp_path):
    (file := tmp_path / "many.txt").write_text("\n".join(map(str, range(1000))))
    numbers = [int(entry.place.split()[1]) for entry in read_prompts([file], 20).entries]
    assert len(set(numbers)) == 20 and min(numbers) < 200 and max(numbers) > 800
    assert read_prompts([file], 20).entries == read_prompts([file], 20).entries


def test_each_kind_gets_its_part_of_the_sample_however_rare_it_is(tmp_path):
    (chats := tmp_path / "chat.txt").write_text("Why?\n" * 500)
    records = [{"prompt": "Q", "category": "edits"}] * 30 + [{"body": {"messages": chat("Q")}, "category": 7}, {"a": 1}]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    sample = read_prompts([chats, log], 9)
    assert sample.records == {str(chats): 500, "edits": 30, "7": 1}
    assert Counter(entry.kind for entry in sample.entries) == {str(chats): 4, "edits": 4, "7": 1}
    assert sample.what_was_left_out().startswith(f"'{log}': Left out 1 of the records. At line 32")
    assert len(read_prompts([chats, log], 1).entries) == 3


def test_kinds_past_the_limit_share_a_row(tmp_path):
    records = [{"prompt": "Q", "category": number} for number in range(100)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert list(read_prompts([log], 64).records.values()) == [1] * 16 + [84]


@pytest.mark.parametrize(
    ("content", "words"),
    [(b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3 is not JSON"), (b'{"answer": "a"}', "only answers")],
)
def test_a_bad_file_is_told_before_the_model_is_looked_for(tmp_path, capsys, content, words):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["tune", str(tmp_path / "absent"), "--prompts", str(tmp_path / "bad.jsonl")])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "head", "flags"),
    [
        (["T", "H", "--json"], "H", []),
        (["T", "-tp", "2", "--json"], None, ["-tp", "2"]),
        (["--json", "T", "H", "-tp", "2"], "H", ["-tp", "2"]),
        (["T", '--speculative-config={"model": "H"}', "--json"], None, ['--speculative-config={"model": "H"}']),
    ],
)
def test_whose_flags_are_whose(monkeypatch, words, head, flags):
    seen = []
    monkeypatch.setattr(check, "run", seen.append)
    main(["check", *words])
    assert [(args.target, args.head, args.json, args.vllm_flags) for args in seen] == [("T", head, True, flags)]
