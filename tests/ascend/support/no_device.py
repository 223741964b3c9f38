"""Imports the real torch_npu where there is no NPU and no CANN. Import this before torch.

CANN's libraries are replaced by ones whose functions do nothing, so nothing can run on an "npu" device. What is left is
real: operator schemas, shape functions, torchair's converters, npugraph_ex's passes and vllm-ascend's Python.
"""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HAS_NPU = Path("/dev/davinci_manager").exists()
DEVICE = "npu" if HAS_NPU else "cpu"

_LIBRARY = re.compile(r"lib(hccl|ascend|acl_|ge_|graph|fmk_|atb)")
_SYMBOL = re.compile(r"acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge|_ZN3atb|\w+_s$")
_BODIES = {
    "aclrtGetSocName": 'const char *{}(void) {{ return "Ascend910B4"; }}',
    "aclrtGetDeviceCount": "int {}(unsigned *count) {{ *count = 1; return 0; }}",
    "aclrtGetDevice": "int {}(int *device) {{ *device = 0; return 0; }}",
    "aclrtGetCurrentContext": "int {}(void **context) {{ static int one; *context = &one; return 0; }}",
}


def _output(*command, stdin=None):
    return subprocess.run(list(map(str, command)), input=stdin, check=True, capture_output=True, text=True).stdout


def _build_libraries(folder):
    libraries, wanted, defined = set(), set(), set()
    for path in Path(find_spec("torch_npu").origin).parent.rglob("*.so"):
        libraries.update(filter(_LIBRARY.match, re.findall(r"NEEDED.*\[(.+)\]", _output("readelf", "-d", path))))
        for symbols, which in ((wanted, "--undefined-only"), (defined, "--defined-only")):
            symbols.update(line.split()[-1] for line in _output("nm", "-D", which, path).splitlines())
    names = sorted({*filter(_SYMBOL.match, wanted - defined), *_BODIES})
    source = "\n".join(_BODIES.get(name, "long {}(void) {{ return 0; }}").format(name) for name in names)
    scratch = Path(tempfile.mkdtemp(dir=folder.parent))  # so that an interrupted build leaves no half-filled folder
    for library in libraries:
        command = "gcc", "-shared", "-fPIC", "-w", "-xc", "-", f"-Wl,-soname,{library}", "-o", scratch / library
        _output(*command, stdin=source if library == "libascendcl.so" else "")
    scratch.rename(folder)


def import_torch_npu():
    if HAS_NPU:
        import torch_npu

        return
    assert "torch" not in sys.modules, "run tests/ascend by itself: importing torch has already tried to load CANN"
    folder = Path(sys.prefix, f"empty-cann-{version('torch_npu')}")
    if not folder.exists():
        _build_libraries(folder)
    for library in sorted(folder.iterdir()):
        ctypes.CDLL(str(library), mode=os.RTLD_GLOBAL)
    # For child processes, such as the one in which vLLM inspects a model class.
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")]))

    import torch
    import torch_npu
    from torchair.core import _torchair

    # The calls that would reach the driver while tracing, or at exit.
    torch.accelerator.is_available = lambda: False
    torch_npu.npu.current_device = lambda: 0
    torch_npu.npu.get_device_name = lambda device_name=None: "Ascend910B4"
    _torchair.InitializeGraphEngine = lambda options: None
    _torchair.FinalizeGraphEngine = lambda: None
    _torchair.check_cann_compat = lambda op_type, inputs, attrs: ""

    from tests.ascend.support import (
        cann_attention,
        flash_attention,
        indexing,
        kernels,
        quantized_kernels,
        stand_in,
        triton_on_cpu,
    )

    kernels.register()
    quantized_kernels.register()
    cann_attention.install()
    indexing.install()
    flash_attention.install()
    triton_on_cpu.install()
    stand_in.install()
