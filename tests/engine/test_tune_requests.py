"""What `tune` gives its engine for the requests in a file, and what the server's flags do to its clock."""

import base64
import io
import json
import shlex
import sys
from copy import deepcopy
from types import ModuleType, SimpleNamespace

import pytest

from graph_proposer.cli import main
from tests.engine import models
from tests.engine.tuning import run_tune
from tests.support.heads import Checkpoint

pytestmark = pytest.mark.slow

FLAGS = shlex.split(
    "--dtype float32 --max-num-seqs 2 --kv-cache-memory-bytes 16M --block-size 16 "
    "-sc.speculator_options.backend replay -sc.speculator_options.lookup false "
    "-k 2 --max-tokens 12 --turns 1 --no-rivals --json"
)
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}: {{ tool.function.description }}]{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "{% endfor %}<assistant>{{ opening }}"
)
USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "function": {"name": "sky", "description": "The weather", "parameters": {}}}
CALL = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"city": "Oslo"}'}}
TOOL_CHAT = [
    USER,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
]
HOT = {"prompt": "Hot", "temperature": 0.5, "top_k": 3, "max_tokens": 5, "n": 8}
# Each record, and the prompt that the server builds for it.
REQUESTS = [
    ({"messages": TOOL_CHAT, "tools": [TOOL]}, "[sky: The weather]<user>Hi<assistant>sky(Oslo)<tool>Rain<assistant>"),
    ({"prompt": [USER]}, "<user>Hi<assistant>"),
    ({"question_id": 1, "turns": ["A river?", "Its end?"]}, "<user>A river?<assistant>"),
    ({"question": "1 + 1?", "answer": 2}, "<user>1 + 1?<assistant>"),
    ({"messages": [USER], "chat_template_kwargs": {"opening": "So"}}, "<user>Hi<assistant>So"),
    ({"category": "hot", "url": "/v1/completions", "body": HOT}, "Hot"),
    ({"url": "/v1/completions", "body": {"prompt": "Stop", "stop": ["\ufffd"], "stream": True}}, "Stop"),
    ({"url": "/v1/completions", "body": {"prompt": "Pick", "structured_outputs": {"choice": ["yes"]}}}, "Pick"),
    ({"url": "/v1/responses", "body": {"instructions": "Be", "input": "Go"}}, "<system>Be<user>Go<assistant>"),
]
REFUSED = [{"messages": [USER], "top_p": "a secret"}, {"messages": [USER], "logit_bias": {"99999": 1}}]


def tune(target, head, records, folder, *more):
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    prompts = "--prompts", folder / "prompts.jsonl"
    return json.loads(run_tune(target, head, *prompts, "--temperature", "0", *FLAGS, *more))


def watch_requests(patch):
    """Returns a list that gets the prompt and the sampling settings of each request that the engine is given."""
    from vllm.v1.engine.llm_engine import LLMEngine

    added = []
    add_request = LLMEngine.add_request

    def watched(engine, name, prompt, params):
        added.append((prompt, deepcopy(params)))
        return add_request(engine, name, prompt, params)

    patch.setattr(LLMEngine, "add_request", watched)
    return added


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    config, tensors = models.target()
    folder = tmp_path_factory.mktemp("chat target")
    models.save_with_tokenizer(Checkpoint(config | {"max_position_embeddings": 256}, tensors), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def tuned(target, folders, tmp_path_factory):
    """The report, and the sampling settings with which each prompt was first run."""
    records = [record for record, _ in REQUESTS] + REFUSED
    flags = "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--batch", "2"
    with pytest.MonkeyPatch.context() as patch:
        added = watch_requests(patch)
        report = tune(target, folders["all"], records, tmp_path_factory.mktemp("prompts"), *flags)
    return report, {bytes(prompt["prompt_token_ids"]).decode(): params for prompt, params in reversed(added)}


@pytest.mark.next_vllm
def test_each_prompt_is_the_servers(tuned):
    assert set(tuned[1]) == {prompt for _, prompt in REQUESTS}


def test_each_request_keeps_its_own_sampling_settings(tuned):
    own, usual = tuned[1]["Hot"], tuned[1]["<user>Hi<assistant>"]
    assert (own.temperature, own.top_k, own.max_tokens) == (0.5, 3, 5)
    assert (usual.temperature, usual.max_tokens) == (0, 12)
    assert tuned[1]["Stop"].stop == ["\ufffd"] and tuned[1]["Pick"].structured_outputs.choice == ["yes"]


def test_a_request_for_several_answers_counts_as_that_many(tuned):
    _, hot = tuned[0]["batches"][0]["kinds"]
    assert (hot["name"], hot["prompts"], hot["share"]) == ("hot", 1, 8 / 16)


def test_it_names_what_it_did_not_run(tuned):
    setup, notes = tuned[0]["setup"], " ".join(tuned[0]["notes"])
    assert (setup["prompts"], setup["left_out"]) == (len(REQUESTS), 2)
    assert "At line 10: the server refuses its top_p" in notes and "At line 11: " in notes and "secret" not in notes
    assert 'first of the "turns" was asked in 1 ' in notes and "grammar in 1 " in notes


def test_an_image_reaches_the_engine(target, folders, tmp_path, monkeypatch):
    """The target is a LLaVA with random weights, which makes four tokens of an image."""
    from PIL import Image
    from transformers import AutoTokenizer, CLIPImageProcessor, LlavaProcessor

    # vLLM's LLaVA also imports Pixtral's image processor, which needs torchvision. Nothing here calls it.
    pixtral = ModuleType("transformers.models.pixtral.image_processing_pixtral")
    pixtral._num_image_tokens = pixtral.get_resize_output_image_size = None
    monkeypatch.setitem(sys.modules, pixtral.__name__, pixtral)
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava", "image_token_index": ord("~")}
    config |= {"text_config": models.target().config, "vision_config": vision}
    llava = models.save(Checkpoint(config, models.target().tensors), tmp_path / "llava")
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    tokenizer = AutoTokenizer.from_pretrained(target)
    processor = LlavaProcessor(images, tokenizer, 4, "default", TEMPLATE, "~", num_additional_image_tokens=1)
    processor.save_pretrained(llava)
    Image.new("RGB", (8, 8), "red").save(png := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "text", "text": "~?"}, {"type": "image_url", "image_url": {"url": url}}]

    added = watch_requests(monkeypatch)
    records = [{"messages": [{"role": "user", "content": parts}]}]
    report = tune(llava, folders["none"], records, tmp_path, "--load-format", "dummy", "--batch", "1")
    assert report["setup"]["left_out"] == 0 and added
    for prompt, _ in added:
        assert prompt["prompt_token_ids"].count(ord("~")) == 4
        assert prompt["mm_kwargs"]["image"][0]["pixel_values"].data.shape == (3, 8, 8)


def test_the_servers_flags_do_not_bend_the_clock(target, folders, tmp_path, monkeypatch):
    """Time passes only as the target runs: a second for each token of a request. So a round takes k + 1 seconds."""
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    seconds = []
    sample_tokens = GPUModelRunner.sample_tokens

    def step(runner, *arguments):
        batch = runner.execute_model_state.input_batch
        seconds.append(batch.num_tokens / batch.num_reqs)
        return sample_tokens(runner, *arguments)

    clock = SimpleNamespace(perf_counter=lambda: sum(seconds))
    monkeypatch.setattr(GPUModelRunner, "sample_tokens", step)
    monkeypatch.setattr("graph_proposer.engine.commands.tune_engine.time", clock)
    monkeypatch.setattr("graph_proposer.engine.commands.draft_clock.time", clock)
    monkeypatch.setattr("graph_proposer.cli.tune.search.finalist", lambda estimate: estimate.with_k(2))
    flags = "--stream-interval 8 --prefill-schedule-interval 16 --async-scheduling-depth 6 --max-num-active-seqs 1"
    report = tune(target, folders["all"], [{"messages": [USER], "stream_interval": 8}], tmp_path, *flags.split())
    (batch,) = report["batches"]
    assert batch["no_speculation"]["target_ms"] == 1000
    assert [row["target_ms"] for row in batch["by_k"]] == [1000, 2000, 3000]
    assert not any("cannot hold" in note for note in report["notes"])


@pytest.mark.parametrize("command", ["check", "tune"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--speculative-config", "[1]"], "must be a JSON object, and is [1]"),
        (["--speculative-config", '{"method": 3}'], '"method" in --speculative-config must be a string'),
        (["--speculative-config", '{"model": ["a"]}'], '"model" in --speculative-config must be a string'),
        (["--config", "bad.yaml"], "vLLM cannot read its flags"),
    ],
)
def test_bad_flags_of_vllms(target, tmp_path, monkeypatch, capfd, command, flags, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")
    (tmp_path / "bad.yaml").write_text("port: [")
    with pytest.raises(SystemExit, match="1"):
        main([command, target, *(["--prompts", "bad.yaml"] if command == "tune" else []), *flags])
    assert words in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--enable-auto-tool-choice --tool-call-parser absent", "cannot build prompts with these flags"),
        ("--raw", "its tools or media need a chat template"),
        ("", "requires --enable-auto-tool-choice"),
        ("-sc.rejection_sample_method synthetic -sc.synthetic_acceptance_length 2", "makes it up"),
    ],
)
def test_flags_with_which_it_would_not_measure_the_request(target, folders, tmp_path, capfd, flags, words):
    with pytest.raises(SystemExit, match="1"):
        tune(target, folders["all"], [REQUESTS[0][0]], tmp_path, *flags.split())
    assert words in capfd.readouterr().err
