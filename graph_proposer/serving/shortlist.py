"""A shortlist's file: token ids, one a line, each with its text if that is known. Or one of SGLang's token maps."""

import io
import json
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

TOKEN_MAP_SUFFIXES = ".pt", ".pth", ".bin"
MAX_BYTES = 64 << 20  # a list of 250,000 tokens takes 5 MiB
MAX_IDS = 1 << 21  # eight times the largest vocabularies
_LINE = re.compile(r'(-?[0-9]{1,18})(?:\s+(".*"))?')
_Entry = tuple[int, str | None]  # a token's id, and its text if the file has that


class Tokenizer(Protocol):
    def decode(self, ids: list[int], /, *, skip_special_tokens: bool) -> str: ...


def format_shortlist(ids: Iterable[int], tokenizer: Tokenizer) -> str:
    """Returns the file's content. The ids ascend, so that it does not show which words users write most."""
    lines = [f"{each}\t{json.dumps(_text(tokenizer, each), ensure_ascii=False)}\n" for each in sorted(ids)]
    return "# A shortlist for graph-proposer: a token's id, then its text.\n" + "".join(lines)


def read_shortlist(path: Path, vocab_size: int, tokenizer: Tokenizer | None = None) -> list[int]:
    """Returns the distinct ids, in ascending order. With a tokenizer, the texts in the file must be its own."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_size(len(content))
        is_token_map = path.suffix.lower() in TOKEN_MAP_SUFFIXES
        entries = _read_token_map(content) if is_token_map else _read_plain(content)
        _check_are_ids(entries)
        texts = dict(entries)
        _check_fit(texts, vocab_size, tokenizer)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use the shortlist {str(path)!r}: {getattr(error, 'strerror', error)}.") from None
    return sorted(texts)


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")


def _check_count(num_ids: int) -> None:
    if num_ids > MAX_IDS:
        raise ValueError(f"it has more than the limit of {MAX_IDS:,} ids")


def _text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.decode([token], skip_special_tokens=False)


def _read_plain(content: bytes) -> list[_Entry]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not text in UTF-8, and the name of an SGLang token map ends in .pt") from None
    entries: list[_Entry] = []
    for number, line in enumerate(map(str.strip, io.StringIO(text, newline=None)), 1):
        if not line or line.startswith("#"):
            continue
        try:
            if not (parts := _LINE.fullmatch(line)):
                raise ValueError
            entries.append((int(parts[1]), parts[2] and json.loads(parts[2])))
        except ValueError:
            raise ValueError(
                f"line {number} is {line[:40]!r}, and not one token id, alone or with its text as a JSON string"
            ) from None
        _check_count(len(entries))
    return entries


def _read_token_map(content: bytes) -> list[_Entry]:
    import torch

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:  # torch's old format is no zip
        _check_size(sum(member.file_size for member in archive.infolist()))
    try:
        ids = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # torch's own message advises a way of loading that runs the file's code
        raise ValueError("torch cannot load it as plain data, as it does an SGLang token map") from None
    if isinstance(ids, torch.Tensor) and ids.dim() == 1 and ids.layout == torch.strided and not ids.is_meta:
        _check_count(len(ids))  # a view may have far more elements than the file stores
        ids = ids.tolist()
    if not isinstance(ids, list | tuple) or any(type(each) is not int for each in ids):
        raise ValueError("an SGLang token map is one flat list of whole numbers, and this is not")
    _check_count(len(ids))
    return [(each, None) for each in ids]


def _check_are_ids(entries: list[_Entry]) -> None:
    """A mask over the vocabulary, a table of counts and a head's `d2t` are lists of small whole numbers too."""
    if not entries:
        raise ValueError("it lists no token")
    bare = [token for token, text in entries if text is None]
    distinct = set(bare)
    if len(bare) > 2 and distinct <= {0, 1}:
        raise ValueError("it is a mask of 0s and 1s. List the ids at which it has a 1")
    if len(bare) > 2 * len(distinct):
        raise ValueError(
            f"only {len(distinct):,} of its {len(bare):,} numbers differ, as in a table of counts or offsets. "
            "List each token's id once"
        )


def _check_fit(texts: dict[int, str | None], vocab_size: int, tokenizer: Tokenizer | None) -> None:
    rebuild = "Build one for this model with `graph-proposer shortlist`"
    if outside := [each for each in texts if not 0 <= each < vocab_size]:
        raise ValueError(
            f"{len(outside)} of its ids, such as {outside[0]}, are outside the vocabulary, "
            f"which ends at {vocab_size - 1}. {rebuild}"
        )
    if tokenizer is None:
        return
    for token, text in texts.items():
        # Implementations of one tokenizer differ in the spaces around a token that stands alone.
        if text is not None and (own := _text(tokenizer, token)).strip() != text.strip():
            raise ValueError(
                f"it was made for another tokenizer. It has token {token} as {text[:40]!r}, "
                f"and the model has it as {own!r}. {rebuild}"
            )
