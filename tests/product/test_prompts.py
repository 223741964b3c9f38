"""What `tune` takes from a file of prompts, and how the commands tell vLLM's flags from their own."""

import json

import pytest

from graph_proposer.cli import check, main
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
    prompts = sorted(read_prompts(tmp_path / name, 64))
    assert [[message.content for message in prompt.messages] for prompt in prompts] == [[x] for x in QUESTIONS]


def test_a_sample_comes_from_the_whole_file_and_repeats(tmp_path):
    (file := tmp_path / "many.txt").write_text("\n".join(map(str, range(1000))))
    numbers = [prompt.number for prompt in read_prompts(file, 20)]
    assert len(set(numbers)) == 20 and min(numbers) < 200 and max(numbers) > 800
    assert numbers == [prompt.number for prompt in read_prompts(file, 20)]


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
