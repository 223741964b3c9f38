"""Reads the numbers in a checkpoint. It uses numpy, since threads that torch started would hang a forked worker."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graph_proposer.checkpoint.weights import Stored

# Without its sign bit, a float is infinite or NaN from this pattern up.
_FIRST_NON_FINITE: dict[str, np.unsignedinteger[Any]] = {
    "float64": np.uint64(0x7FF << 52), "float32": np.uint32(0x7F800000), "bfloat16": np.uint16(0x7F80),
    "float16": np.uint16(0x7C00), "float8_e4m3fn": np.uint8(0x7F), "float8_e5m2": np.uint8(0x7C),
}  # fmt: skip
_CHUNK = 2**20
_REMOTE_TENSORS, _REMOTE_BYTES = 32, 2**16  # each tensor costs a request


def array(tensor: Stored) -> NDArray[Any]:
    return np.frombuffer(tensor.read(0, tensor.nbytes), tensor.dtype)


def _largest_magnitude(tensor: Stored, nbytes: int) -> int:
    """Returns the largest magnitude among the first `nbytes`, as a bit pattern."""
    bits = _FIRST_NON_FINITE[tensor.dtype].dtype
    chunks = (tensor.read(start, min(_CHUNK, nbytes - start)) for start in range(0, nbytes, _CHUNK))
    return max((int((np.frombuffer(chunk, bits) & (np.iinfo(bits).max >> 1)).max()) for chunk in chunks), default=0)


def is_zero(tensor: Stored) -> bool:
    return tensor.dtype in _FIRST_NON_FINITE and _largest_magnitude(tensor, tensor.nbytes) == 0


def search_for_nan(tensors: dict[str, Stored], budget: int) -> tuple[list[str], int, int]:
    """Returns the tensors that hold NaN or infinity, the bytes that were searched, and the bytes of all floats.

    Beyond `budget` bytes, each tensor gives the same share from its start. Training spreads a NaN everywhere.
    """
    floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype in _FIRST_NON_FINITE}
    local = {name: tensor.nbytes for name, tensor in floats.items() if not tensor.is_remote}
    share = budget / max(sum(local.values()), 1)
    lengths = {name: min(nbytes, int(nbytes * share) // 8 * 8 + 2**16) for name, nbytes in local.items()}
    remote = [name for name in floats if name not in local]
    lengths |= {name: min(floats[name].nbytes, _REMOTE_BYTES) for name in remote[:: len(remote) // _REMOTE_TENSORS + 1]}

    def is_broken(name: str) -> bool:
        return _largest_magnitude(floats[name], lengths[name]) >= int(_FIRST_NON_FINITE[floats[name].dtype])

    with ThreadPoolExecutor(8) as pool:
        broken = [name for name, verdict in zip(lengths, pool.map(is_broken, lengths), strict=True) if verdict]
    return broken, sum(lengths.values()), sum(tensor.nbytes for tensor in floats.values())
