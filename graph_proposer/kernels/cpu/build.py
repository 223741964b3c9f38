"""Builds the C++ kernels for this CPU, once, and tells tracers their shapes."""

import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch._ops import _OpNamespace

from graph_proposer.capture.build_cache import cached_build, compiler
from graph_proposer.capture.direct_calls import KERNEL_LIBRARY

_HERE = Path(__file__).parent
_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-march=native",
    "-std=c++20",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fopenmp",
    "-shared",
    "-fPIC",
    f"-Wl,-soname,{KERNEL_LIBRARY}",
]
_LIBRARIES = ["-ltorch_cpu", "-lc10"]


def _build(folder: Path) -> None:
    """Calls the compiler itself. cpp_extension.load would need ninja, and would run both programs at every start."""
    from torch.utils.cpp_extension import include_paths, library_paths  # slow to import

    paths = [*(f"-I{path}" for path in include_paths()), *(f"-L{path}" for path in library_paths()), *_LIBRARIES]
    command = [compiler(), *_FLAGS, str(_HERE / "operators.cpp"), *paths, "-o", str(folder / "kernels.so")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"{command[0]} cannot build the CPU kernels, which need C++20 and OpenMP:\n{result.stderr}")


def _load(folder: Path) -> None:
    torch.ops.load_library(folder / "kernels.so")


@cache
def cpu_kernels() -> _OpNamespace:
    """Returns the namespace of the operators. The first call builds them, or loads them from the compile cache."""
    sources = [path.read_text() for path in [_HERE / "operators.cpp", *sorted(_HERE.glob("*.h"))]]
    cached_build("the CPU kernels", "".join(sources + _FLAGS + _LIBRARIES), _build, _load)
    torch.library.register_fake("graph_proposer::packed_linear", _linear)
    torch.library.register_fake("graph_proposer::packed_linear_max", _best)
    torch.library.register_fake("graph_proposer::screened_max", _best)
    torch.library.register_fake("graph_proposer::paged_attention", _paged_attention)
    return torch.ops.graph_proposer


def _linear(x: Tensor, panels: Tensor, is_narrow: Tensor, scales: Tensor | None, columns: int) -> Tensor:
    # x: [rows, in], in the panels' type if a word of them holds several inputs, else float32; scales: [columns] float32
    return x.new_empty(x.shape[0], columns, dtype=torch.float32)


def _best(x: Tensor, *weights: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.float32), x.new_empty(x.shape[0], dtype=torch.int64)


def _paged_attention(query: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    # query: [num_reqs, kv_heads, queries, dim] float32
    return query.new_empty(query.shape), query.new_empty(*query.shape[:3], 1)
