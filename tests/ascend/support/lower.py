"""Lowers Triton kernels for Atlas A2 with Huawei's compiler. It runs in that compiler's environment, without torch.

Standard input is a JSON list of launches: {"file", "name", "arguments", "constants"}, where an argument is a number
or a pointer's type. Standard output lists, for each, null or why it was refused.

Lowering ends at HIVM, the last IR, in which the unified buffer has been laid out. The step from there to a binary
ships only with CANN.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.resources import files
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import triton  # noqa: F401  # sets up its backends
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

CHIP = "Ascend910B3"
# What triton-ascend switches on for A2 and A3.
FEATURES = "auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"


@cache
def load(file):
    spec = spec_from_file_location(Path(file).stem, file)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def specialize(kernel, arguments, constants):
    """As a launch does, which makes a constant of an integer 1."""
    signature = {}
    for parameter, value in zip(kernel.params, arguments, strict=False):
        if isinstance(value, int) and value == 1 and not parameter.do_not_specialize:
            constants = constants | {parameter.name: 1}
        signature[parameter.name] = {int: "i32", float: "fp32"}.get(type(value), value)
    return ASTSource(kernel, signature, constants)


def to_linalg(source):
    """triton-ascend's stages but the last, which asks a device for its name."""
    backend = make_backend(GPUTarget("npu", CHIP, 0))
    options, stages, context = backend.parse_options({}), {}, ir.context()
    backend.add_stages(stages, options)
    ir.load_dialects(context)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options))
    return stages["ttadapter"](stages["ttir"](module, metadata), metadata)


def slow_code(lowered):
    """triton-ascend 3.6, which vllm-ascend uses, makes this select one element at a time."""
    if re.search(r"@vcmp\w*_int", lowered) and re.search(r"@vsel\w*_float", lowered):
        return "it selects floats by a comparison of integers"
    return None


def refusal(source):
    command = [files("ascendnpuir") / "bin/bishengir-compile", "kernel.mlir", f"--target={CHIP}", "--save-temps=temps"]
    command += [*(f"--enable-{feature}=true" for feature in FEATURES), "-o", "kernel"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(to_linalg(source))
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr  # it fails for want of CANN
        if lowered := next(Path(folder).rglob("module.hivm.opt.mlir"), None):
            return slow_code(lowered.read_text())
    return overflow[0] if (overflow := re.search("ub overflow, .* available", log)) else log


if __name__ == "__main__":
    launches = json.load(sys.stdin)
    sources = [specialize(getattr(load(x["file"]), x["name"]), x["arguments"], x["constants"]) for x in launches]
    distinct = {source.hash(): source for source in sources}
    refusals = {key: refusal(source) for key, source in distinct.items()}
    print(json.dumps([refusals[source.hash()] for source in sources]))
