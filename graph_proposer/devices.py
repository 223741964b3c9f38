"""The operators and the reader that go with a backend, for vLLM's own cache layout. Ascend's are in its platform."""

from torch import Tensor

from graph_proposer.attention.cpu import CpuReader
from graph_proposer.attention.gather import GatherReader
from graph_proposer.attention.reader import Reader
from graph_proposer.draft.cpu_operators import CpuOperators
from graph_proposer.draft.operators import Operators


def check_quantization(backend: str, quantization: str | None) -> None:
    if quantization is not None and backend != "inductor":
        raise ValueError(
            f"The {backend} backend has no {quantization} matmul. Drop the quantization option, "
            "or use the inductor backend on a CPU, or an Ascend NPU."
        )


def operators_for(backend: str, quantization: str | None = None) -> Operators:
    check_quantization(backend, quantization)
    return CpuOperators(int8=quantization == "int8") if backend == "inductor" else Operators()


def reader_for(backend: str, keys: Tensor, values: Tensor) -> Reader:
    if backend == "cuda":
        from graph_proposer.attention.cuda import TritonReader  # Triton may be absent elsewhere

        return TritonReader(keys, values)
    return CpuReader(keys, values) if backend == "inductor" else GatherReader(keys, values)
