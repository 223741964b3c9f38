"""The settings that an example gives vLLM, from running it up to the point where it would start the engine."""

import dataclasses
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[3] / "examples" / "ascend"


def serve_arguments(script, **variables):
    """What the script gives `vllm serve`, starting with the model."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
        Path(folder, "vllm").chmod(0o755)
        environment = os.environ | variables | {"PATH": f"{folder}:{os.environ['PATH']}"}
        command, *arguments = subprocess.check_output(EXAMPLES / script, env=environment, text=True).split("\0")[:-1]
    assert (command, arguments[1:3]) == ("serve", ["--host", "127.0.0.1"])
    return arguments


def serve_settings(arguments):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    parsed, bare = parser.parse_args(arguments), parser.parse_args(arguments[:1])
    names = (field.name for field in dataclasses.fields(EngineArgs))
    given = {name: getattr(parsed, name) for name in names if getattr(parsed, name, 0) != getattr(bare, name, 0)}
    return given | {"model": parsed.model_tag, "compilation_config": _as_given(given["compilation_config"])}


def _as_given(config):
    return {name: value for name, value in vars(config).items() if value != getattr(type(config)(), name)}


def _offline_settings(script, arguments):
    with mock.patch("vllm.LLM", autospec=True) as llm, mock.patch.object(sys, "argv", [str(script), *arguments]):
        llm.return_value.generate.return_value = []
        runpy.run_path(str(script), run_name="__main__")
    (model,), (_, params) = llm.call_args.args, llm.return_value.generate.call_args.args
    sampling = {"temperature": params.temperature, "top_p": params.top_p}
    return llm.call_args.kwargs | {"model": model, "sampling": sampling}


def example_settings(example, model, head):
    os.environ.update(MODEL=model, HEAD=head)
    name, *arguments = example.split()
    script = EXAMPLES / name
    return serve_settings(serve_arguments(name)) if script.suffix == ".sh" else _offline_settings(script, arguments)
