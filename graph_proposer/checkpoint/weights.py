"""The names, shapes and bytes of a checkpoint's tensors. Nothing is read before it is asked for."""

import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import TensorInfo  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from graph_proposer.checkpoint.limits import MAX_INDEX_BYTES, read_json
from graph_proposer.checkpoint.source import Source
from graph_proposer.checkpoint.wording import some
from graph_proposer.errors import cause

_INDEX = "model.safetensors.index.json"
_NOT_WEIGHTS = "training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"
_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2", "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8",
    "BOOL": "bool",
}  # fmt: skip
UNQUANTIZED = "float64", "float32", "float16", "bfloat16"  # these load in the target's dtype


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
    container, files = _files(source, wanted)
    tensors: dict[str, Stored] = {}
    for name in files:
        if name.endswith(".safetensors"):
            tensors |= _safetensors(source, name)
        elif name in source.on_disk or download:
            tensors |= _pickled(name, source.download(name))
        else:
            raise OutOfReach(f"{name!r} would have to be downloaded whole")
    return Weights(container, {name: tensor for name, tensor in tensors.items() if wanted(name)})


def _files(source: Source, wanted: Callable[[str], bool]) -> tuple[str, list[str]]:
    names = [name for name in source.sizes if not name.startswith(".") and not name.endswith(_NOT_WEIGHTS)]
    if any(name.startswith("consolidated") and name.endswith(".safetensors") for name in names):
        raise OutOfReach("they are in Mistral's consolidated format")
    if _INDEX in names:  # the Hub's reader of indexes would open every shard of a target, for one MTP layer
        index = read_json(source.download(_INDEX), MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
            raise Damaged(f"{_INDEX} has no 'weight_map' from tensors to files.")
        shards = sorted({index[tensor] for tensor in filter(wanted, index)})
        if lost := [name for name in shards if name not in source.sizes]:
            raise Absent(f"{source.name!r} lacks {some(lost)}, which its index lists.")
        return "safetensors shards", shards
    for container in ("safetensors", "bin", "pt"):
        if files := [name for name in names if name.endswith(f".{container}")]:
            return container, files
    raise Absent(f"There is no .safetensors, .bin or .pt file in {source.name!r}.")


def _refuse_pointer(name: str, start: bytes) -> None:
    if start == b"version ":
        raise Absent(f"{name!r} is a Git LFS pointer, not the weights themselves.")


def _safetensors(source: Source, name: str) -> dict[str, Stored]:
    path, file_size = source.download(name) if source.downloads else source.on_disk.get(name), source.sizes[name]
    start = source.read(name, 0, 8) if file_size else b""
    _refuse_pointer(name, start)
    data_start = 8 + int.from_bytes(start, "little")
    if data_start > file_size:
        raise Damaged(f"{name!r} is truncated, or is not a safetensors file: it has no whole header.")
    try:
        if path:
            header = hub.parse_local_safetensors_file_metadata(path)
        else:
            header = hub.HfApi().parse_safetensors_file_metadata(source.name, name, revision=source.commit)
        end = data_start + max((tensor.data_offsets[1] for tensor in header.tensors.values()), default=0)
        if path and end <= file_size:
            safe_open(path, "np")  # vLLM's reader has the last word on the rest
    except RecursionError:
        raise Damaged(f"{name!r} is not a sound safetensors file: its header is nested too deep.") from None
    except (SafetensorsParsingError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{name!r} is not a sound safetensors file: {cause(error)}") from None
    if end > file_size:
        raise Damaged(f"{name!r} is truncated: it has {file_size:,} of {end:,} bytes.")

    def stored(tensor: TensorInfo) -> Stored:
        first, last = tensor.data_offsets
        return Stored(
            _DTYPES.get(tensor.dtype, tensor.dtype.lower()),
            tuple(tensor.shape),
            last - first,
            lambda start, length: source.read(name, data_start + first + start, length),
            is_remote=path is None,
        )

    return {key: stored(tensor) for key, tensor in header.tensors.items()}


def _pickled(name: str, path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        _refuse_pointer(name, file.read(8))
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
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
