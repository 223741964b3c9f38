"""Notes a round's Triton launches, and has Huawei's compiler lower them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from graph_proposer.round.attention.ascend import TndReader
from graph_proposer.round.operators.fused import FusedOperators

LOWER = Path(sys.prefix, "triton-ascend/bin/python"), "-I", Path(__file__).parent / "lower.py"
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.int8: "*i8",
}


# The 950's compiler takes seconds a kernel, so the default run gives the later chips only one shape of each kernel.
@pytest.fixture(params=["A2", *(pytest.param(chip, marks=pytest.mark.soak) for chip in ("A3", "950"))])
def launches(request, monkeypatch):
    """Each is noted for one chip, and not run."""
    noted = []

    def note(kernel, *args, grid, warmup, **constants):
        arguments = [POINTERS[x.dtype] if isinstance(x, torch.Tensor) else x for x in args]
        source = {"chip": request.param, "file": kernel.fn.__code__.co_filename, "name": kernel.fn.__name__}
        noted.append(source | {"arguments": arguments, "constants": constants})

    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", note)
    return noted


def parts():
    return {"operators": FusedOperators(40), "reader": TndReader, "device": "meta"}


def lowered(launches):
    """Returns for each launch its "refusal", or else the "calls" and "barriers" of one pass through its loops."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(LOWER, env=environment, input=json.dumps(launches), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusals(launches):
    return {(launch["name"], each["refusal"]) for launch, each in zip(launches, lowered(launches), strict=True)}
