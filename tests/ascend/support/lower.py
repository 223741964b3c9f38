"""Lowers Triton kernels with triton-ascend's own pipeline. It runs in that compiler's environment, without torch.

Standard input is a JSON list of launches: {"chip", "file", "name", "arguments", "constants"}, where an argument is a
number or a pointer's type. Standard output lists {"refusal", "calls", "barriers"} for each.

Lowering ends at HIVM, the last IR, in which the unified buffer has been laid out. The step from there to a binary
ships only with CANN.
"""

import json
import math
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest import mock

import triton
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource

CHIPS = {"A2": "Ascend910B3", "A3": "Ascend910_9391", "950": "Ascend950PR_9599"}
HOT_TRIPS = 32  # our kernels' own scalar loops run over the positions of one request, or over the ranks


class Device950:
    """The compiler asks a 950 how many cube cores and vector cores it has."""

    def __getattr__(self, question):
        answer = (False, 32, 64) if question == "get_device_limit" else False if question.startswith("has") else 32
        return lambda *_: answer


@cache
def load(file):
    spec = spec_from_file_location(Path(file).stem, file)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def specialize(kernel, arguments, constants):
    """As a launch does, which makes a constant of an integer 1."""
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    for parameter, value in zip(kernel.params, arguments, strict=False):
        if isinstance(value, int) and value == 1 and not parameter.do_not_specialize:
            constants = constants | {parameter.name: 1}
        else:
            signature[parameter.name] = {int: "i32", float: "fp32"}.get(type(value), value)
    return ASTSource(kernel, signature, constants)


def lines_with_trips(ir):
    """Yields each line with how often it runs. A loop whose bounds are not constants counts as one trip."""
    loops = []  # the indent and the trips of each open loop
    for line in ir.splitlines():
        indent = len(line) - len(line.lstrip())
        loops = [(depth, trips) for depth, trips in loops if depth < indent]
        yield line, math.prod(trips for _, trips in loops)
        if bounds := re.search(r"scf\.for %\w+ = %c(\d+)\w* to %c(\d+)\w* step %c(\d+)", line):
            loops.append((indent, len(range(*map(int, bounds.groups())))))


def judge(ir):
    lines = list(lines_with_trips(ir))
    copies = "by_scalar" in ir or any(
        trips >= HOT_TRIPS and re.search(r"memref\.(load|store) .*address_space", line) for line, trips in lines
    )
    return {
        "refusal": "it copies one element at a time" if copies else None,
        "calls": sum(trips for line, trips in lines if "call @" in line),
        "barriers": sum(trips for line, trips in lines if "pipe_barrier" in line),
    }


def lower(source, chip, folder):
    run = compiler._run_vendor_npubin

    def keeping_the_ir(command, *args, **kwargs):
        return run([*command, f"--save-temps={folder}"], *args, **kwargs)

    log = ""
    try:
        with mock.patch.multiple(compiler, _run_vendor_npubin=keeping_the_ir, NPUUtils=Device950):
            triton.compile(source, target=GPUTarget("npu", CHIPS[chip], 0))
    except Exception as error:  # at best it fails for want of CANN
        log = str(error)
    if overflow := re.search("ub overflow, .* available", log):
        return {"refusal": overflow[0]}
    lowered = next(folder.rglob("module.hivm.opt.mlir"), None)
    return judge(lowered.read_text()) if lowered and "cannot find" in log.lower() else {"refusal": log}


def main(launches, scratch):
    version = scratch / "x86_64-linux" / "ascend_toolkit_install.info"  # some passes depend on CANN's version
    version.parent.mkdir()
    version.write_text("version=9.2.1\n")
    os.environ.update(ASCEND_HOME_PATH=str(scratch), TRITON_CACHE_DIR=str(scratch / "cache"))
    results = {}
    for launch in launches:
        source = specialize(getattr(load(launch["file"]), launch["name"]), launch["arguments"], launch["constants"])
        key = f"{launch['chip']}-{source.hash()}"
        if key not in results:
            results[key] = lower(source, launch["chip"], scratch / key)
        yield results[key]


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))  # a kernel's file may import constants from the package
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        results = list(main(json.load(sys.stdin), Path(folder)))
    print(json.dumps(results))
