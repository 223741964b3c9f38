"""Bad input gets one clear message, and a run that does not ask for us is left alone."""

import os
import re
import subprocess
import sys

import pytest

from graph_proposer.engine import plugin, versions
from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.serving.options import Options
from tests.engine import models
from tests.engine.harness import run_engine
from tests.engine.heads import HEADS
from tests.engine.live import live
from tests.support.heads import random_head

pytestmark = pytest.mark.slow

HOOK = "vllm.v1.worker.gpu.spec_decode.speculator_config"


def configure(folders, **speculative):
    from vllm.engine.arg_utils import EngineArgs

    speculative = {"method": "graph_eagle3", "model": folders["none"], "num_speculative_tokens": 3} | speculative
    return EngineArgs(
        folders["target"], skip_tokenizer_init=True, speculative_config=speculative
    ).create_engine_config()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket": [1]}, "no option 'bucket'. The options are backend, buckets"),
        ({"backend": "tpu"}, "no backend 'tpu' for cpu devices. Use auto, eager, inductor, replay"),
        ({"backend": "acl"}, "no backend 'acl' for cpu devices"),
        ({"backend": ["eager"]}, "backend must be the name of a backend"),
        *(({"buckets": bad}, "must list positive request counts") for bad in (True, [], [0], [1.5], [True], "1;2")),
        ({"window": 0}, "window must be a positive number of tokens"),
        ({"window": 2**31}, "window is 2147483648, and its limit is 2147483647"),
        *(({"audit": bad}, "audit must be a positive number of rounds") for bad in (0, True, "ten")),
        ({"strict": "very"}, "strict must be true or false"),
        ({"torchair-mode": "ge", "torchair_mode": "ge"}, "torchair_mode is given twice"),
        ({"quantization": "int4"}, "quantization must be 'int8', not 'int4'"),
        ({"quantization": "int8", "backend": "replay"}, "replay backend has no int8 matmul. Drop"),
    ],
    ids=str,
)
def test_bad_options(folders, options, message):
    with pytest.raises(ValueError, match=message):
        configure(folders, speculator_options=options)


def test_options_mean_the_same_as_flags_and_in_yaml():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def parse(*flags):
        arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(flags))
        return Options.parse(arguments.speculative_config["speculator_options"])

    clean = {"buckets": [1, 2], "window": 512, "strict": True, "torchair_mode": "npugraph_ex", "backend": "inductor"}
    typed = {"buckets+": "1,2", "window": "512", "strict": "True", "torchair-mode": "npugraph_ex"}
    typed |= {"backend": "INDUCTOR", "audit": "null", "quantization": "None"}
    flags = [part for name, value in typed.items() for part in (f"-sc.speculator_options.{name}", value)]
    assert parse(*flags).model_dump() == Options().model_dump() | clean
    in_yaml = clean | {"buckets": "1, 2", "window": "512", "strict": "yes", "check-checkpoint": None}
    assert Options.parse(in_yaml) == parse(*flags)
    assert Options.parse({"backend": None, "buckets": 4}) == Options(buckets=[4])


def test_a_missing_head(folders, tmp_path):
    with pytest.raises(ValueError, match=r'given no head\. Set "model"'):
        configure(folders, model=None)
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ValueError, match=r'Cannot find the head .* Set "model"'):
            configure(folders, model=str(folder))
    models.save(random_head(), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(RuntimeError, match="Cannot find any model weights"):
        run_engine(folders["target"], str(tmp_path))


def test_a_head_of_another_hidden_size(folders, tmp_path):
    with pytest.raises(ValueError, match=r"hidden size 128, but .* has 64\. Use a head that was trained for"):
        configure(folders, model=models.save(random_head(hidden_size=128), tmp_path))


def test_with_no_compiler_and_a_cold_cache_it_steps_down_and_says_why(folders, monkeypatch, tmp_path, log):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("GRAPH_PROPOSER_CACHE_DIR", str(tmp_path))
    for user in ("round.operators.cpu", "round.attention.cpu"):  # this process has built the kernels already
        monkeypatch.setattr(f"graph_proposer.{user}.cpu_kernels", cpu_kernels.__wrapped__)
    with live(folders["target"], folders["none"], options={"backend": "auto"}) as server:
        server.serve().assert_matches_reference(HEADS["none"])
        assert server.state() == ("eager", "graph", "stepped_down", [])
    assert re.search("steps down to plain torch, because .*'no-such-compiler' was not found", log.text)


def test_an_unsupported_vllm_stops_only_runs_that_ask_for_us(folders, monkeypatch):
    monkeypatch.setattr(versions, "version", lambda package: "0.37.0")
    monkeypatch.delitem(sys.modules, "graph_proposer.engine.config.classes", raising=False)
    with pytest.raises(ValueError, match=r"needs vllm>=0\.35,<0\.37, and vllm 0\.37\.0 is installed\. Install"):
        configure(folders)
    assert configure(folders, method="eagle3").speculative_config.custom_method is None


@pytest.mark.parametrize("version", ["0.35.0", "0.35.1+empty", "0.35.0rc1", "0.35.1.dev7+g1234", "0.36.0"])
def test_builds_of_a_supported_release_pass(monkeypatch, version):
    installed = {"vllm": version, "torch": "2.13.0+cpu"}
    monkeypatch.setattr(versions, "version", installed.get)
    versions.check_versions()
    installed["torch"] = "2.9.1"
    with pytest.raises(ValueError, match="needs torch"):
        versions.check_versions()


def test_a_vllm_without_the_hook(monkeypatch, log):
    monkeypatch.setitem(sys.modules, HOOK, None)
    monkeypatch.setattr(versions, "version", lambda package: "0.11.0")
    plugin.register()
    (record,) = log.records
    assert record.levelname == "WARNING" and "cannot offer graph_dspark, graph_dflash, graph_eagle3" in record.message
    assert "needs vllm>=0.35,<0.37, and vllm 0.11.0 is installed" in record.message


def test_the_entry_points_do_nothing_unless_asked():
    script = """
import os, sys
sys.modules["vllm"] = None
before = dict(os.environ)
from graph_proposer import host
from graph_proposer.engine import plugin
assert host.activate() is None and plugin.register() is None
assert os.environ == before and "torch" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "GRAPH_PROPOSER_HOST"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
