"""Runs an example as far as the engine's configuration, which real vLLM and vllm-ascend resolve."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[3] / "examples" / "ascend"


def _serve_settings(script):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    folder = Path(f"{script.stem}-bin").resolve()
    folder.mkdir()
    (folder / "vllm").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (folder / "vllm").chmod(0o755)
    printed = subprocess.check_output(script, env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}, text=True)
    command, *arguments = printed.split("\0")[:-1]
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments)
    assert (command, parsed.host) == ("serve", "127.0.0.1")
    parsed.model = parsed.model_tag
    return AsyncEngineArgs.from_cli_args(parsed), None


def _offline_settings(script, arguments):
    from vllm.engine.arg_utils import EngineArgs

    with mock.patch("vllm.LLM", autospec=True) as llm, mock.patch.object(sys, "argv", [str(script), *arguments]):
        llm.return_value.generate.return_value = []
        runpy.run_path(str(script), run_name="__main__")
    _, sampling = llm.return_value.generate.call_args.args
    return EngineArgs(*llm.call_args.args, **llm.call_args.kwargs), (sampling.temperature, sampling.top_p)


def configure_example(example, model, head):
    os.environ.update(MODEL=model, HEAD=head)
    name, *arguments = example.split()
    script = EXAMPLES / name
    settings, sampling = _serve_settings(script) if script.suffix == ".sh" else _offline_settings(script, arguments)
    config = settings.create_engine_config()
    return {
        "speculator": config.speculative_config.speculator_config.speculator_class,
        "k": config.speculative_config.num_speculative_tokens,
        "ranks": config.parallel_config.tensor_parallel_size,
        "max_model_len": config.model_config.max_model_len,
        "graphs": config.compilation_config.cudagraph_mode.name,
        "sampling": sampling,
    }
