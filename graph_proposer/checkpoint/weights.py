"""The names, shapes and bytes of a checkpoint's tensors. Nothing is read before it is asked for."""

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from graph_proposer.checkpoint.report import cause, some
from graph_proposer.checkpoint.source import LocalFile, RemoteFile, Source

_INDEX = "model.safetensors.index.json"
_NOT_WEIGHTS = "training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8",
    "BOOL": "bool",
}  # fmt: skip


class Damaged(ValueError):
    """A file that vLLM could not load either."""


class Absent(ValueError):
    """Weights that are not there."""


class OutOfReach(ValueError):
    """Weights that may be sound, but that cannot be inspected."""


@dataclass(frozen=True)
class Stored:
    dtype: str  # torch's name
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[int, int], Any]  # (start, length) in bytes -> a buffer
    is_remote: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class Weights:
    container: str
    tensors: dict[str, Stored]


def open_weights(source: Source, *, wanted: Callable[[str], bool] = lambda name: True, download: bool) -> Weights:
    """The files that vLLM would pick. A pickle cannot be read in part, so one on the Hub needs `download`."""
    names = source.file_names
    if any(name.startswith("consolidated") and name.endswith(".safetensors") for name in names):
        raise OutOfReach("they are in Mistral's consolidated format")
    for suffix in (".safetensors", ".bin", ".pt"):
        files = [name for name in names if name.endswith(suffix) and not name.endswith(_NOT_WEIGHTS)]
        files = [name for name in files if not name.startswith(".")]
        if suffix == ".safetensors" and _INDEX in names:
            return Weights("safetensors shards", _shards(source, wanted))
        if not files:
            continue
        tensors: dict[str, Stored] = {}
        for name in files:
            file = source.file(name)
            if suffix == ".safetensors":
                tensors |= _safetensors(name, file)
            elif isinstance(file, RemoteFile) and not download:
                raise OutOfReach(f"{name!r} would have to be downloaded whole")
            else:
                tensors |= _pickled(name, LocalFile(source.download(name)))
        return Weights(suffix[1:], {name: tensor for name, tensor in tensors.items() if wanted(name)})
    raise Absent(f"There is no .safetensors, .bin or .pt file in {source.name!r}.")


def _shards(source: Source, wanted: Callable[[str], bool]) -> dict[str, Stored]:
    index = source.json(_INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise Damaged(f"{_INDEX} has no 'weight_map' from tensors to files.")
    files = {name: source.file(name) for name in sorted({index[tensor] for tensor in filter(wanted, index)})}
    if lost := [name for name, file in files.items() if isinstance(file, LocalFile) and not file.path.is_file()]:
        raise Absent(f"{source.name!r} lacks {some(lost)}, which its index lists.")
    found = (item for name, file in files.items() for item in _safetensors(name, file).items())
    return {name: tensor for name, tensor in found if wanted(name)}


def _refuse_pointer(name: str, start: bytes) -> None:
    if start == b"version ":
        raise Absent(f"{name!r} is a Git LFS pointer, not the weights themselves.")


def _safetensors(name: str, file: LocalFile | RemoteFile) -> dict[str, Stored]:
    start, file_size = file.read(0, 8), file.size
    _refuse_pointer(name, start)
    data_start = 8 + int.from_bytes(start, "little")
    if data_start > min(file_size, 10**8):  # the format's own limit
        raise Damaged(f"{name!r} is truncated, or is not a safetensors file: it has no whole header.")
    try:
        header = json.loads(file.read(8, data_start - 8))
        header.pop("__metadata__", None)
        end = data_start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if end <= file_size and isinstance(file, LocalFile):
            safe_open(file.path, "np")  # vLLM's reader has the last word on the rest
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        raise Damaged(f"{name!r} is not a sound safetensors file: {cause(error)}.") from None
    if end > file_size:
        raise Damaged(f"{name!r} is truncated: it has {file_size:,} of {end:,} bytes.")

    def stored(entry: dict[str, Any]) -> Stored:
        first, last = entry["data_offsets"]
        return Stored(
            _DTYPES.get(entry["dtype"], entry["dtype"].lower()),
            tuple(entry["shape"]),
            last - first,
            lambda start, length: file.read(data_start + first + start, length),
            is_remote=isinstance(file, RemoteFile),
        )

    return {tensor: stored(entry) for tensor, entry in header.items()}


def _pickled(name: str, file: LocalFile) -> dict[str, Stored]:
    _refuse_pointer(name, file.read(0, 8))
    try:
        content = torch.load(file.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file.path))
    except UnpicklingError:  # torch's message advises running the code
        raise Damaged(f"{name!r} is not a file of plain tensors, and loading it could run code.") from None
    except Exception as error:  # a cut pickle fails in any number of ways
        raise Damaged(f"{name!r} is truncated or damaged: {cause(error)}") from None
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise Damaged(f"{name!r} is not a flat mapping from names to tensors, as `state_dict()` gives.")
    return {
        str(key): Stored(str(x.dtype).removeprefix("torch."), tuple(x.shape), x.nbytes, partial(_bytes_of, x))
        for key, x in content.items()
    }


def _bytes_of(tensor: torch.Tensor, start: int, length: int) -> Any:
    # The copy of a strided tensor is left to numpy: torch's would start threads, which a forked worker cannot inherit.
    as_integers = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
    return as_integers.ravel().view("uint8")[start : start + length]
