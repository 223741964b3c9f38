"""A shortlist's file: token ids, one a line, each with its text if that is known. Or one of SGLang's token maps."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TOKEN_MAP_SUFFIXES = ".pt", ".pth", ".bin"
MAX_BYTES = 64 << 20  # a list of 250,000 tokens takes 5 MiB
_LINE = re.compile(r'(-?[0-9]{1,18})(?:\s+(".*"))?')


def write_shortlist(path: Path, ids: Iterable[int], tokenizer: Any) -> None:
    lines = [f"{each}\t{json.dumps(_text(tokenizer, each), ensure_ascii=False)}\n" for each in ids]
    path.write_text("# A shortlist for graph-proposer: a token's id, then its text.\n" + "".join(lines), "utf-8")


def read_shortlist(path: Path, vocab_size: int, tokenizer: Any = None) -> list[int]:
    """The distinct ids, in ascending order. With a tokenizer, the texts in the file must be its own."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        texts = dict.fromkeys(_read_token_map(path)) if path.suffix.lower() in TOKEN_MAP_SUFFIXES else _read_plain(path)
        if not texts:
            raise ValueError("it lists no token")
        _check_fit(texts, vocab_size, tokenizer)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use the shortlist {str(path)!r}: {getattr(error, 'strerror', error)}.") from None
    return sorted(texts)


def _text(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([token], skip_special_tokens=False))


def _read_plain(path: Path) -> dict[int, str | None]:
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not text in UTF-8, and the name of an SGLang token map ends in .pt") from None
    texts: dict[int, str | None] = {}
    for number, line in enumerate(map(str.strip, content.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        try:
            if not (parts := _LINE.fullmatch(line)):
                raise ValueError
            texts[int(parts[1])] = parts[2] and json.loads(parts[2])
        except ValueError:
            raise ValueError(
                f"line {number} is {line[:40]!r}, and not one token id, alone or with its text as a JSON string"
            ) from None
    return texts


def _read_token_map(path: Path) -> list[int]:
    import torch

    try:
        ids = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch's own message advises a way of loading that runs the file's code
        raise ValueError("torch cannot load it as plain data, as it does an SGLang token map") from None
    ids = ids.tolist() if isinstance(ids, torch.Tensor) else ids
    if not isinstance(ids, list | tuple) or any(type(each) is not int for each in ids):
        raise ValueError("an SGLang token map is one flat list of whole numbers, and this is not")
    return list(ids)


def _check_fit(texts: dict[int, str | None], vocab_size: int, tokenizer: Any) -> None:
    rebuild = "Build one for this model with `graph-proposer shortlist`"
    if outside := [each for each in texts if not 0 <= each < vocab_size]:
        raise ValueError(
            f"{len(outside)} of its ids, such as {outside[0]}, are outside the vocabulary, "
            f"which ends at {vocab_size - 1}. {rebuild}"
        )
    for token, text in texts.items() if tokenizer else ():
        # Implementations of one tokenizer differ in the spaces around a token that stands alone.
        if text is not None and (own := _text(tokenizer, token)).strip() != text.strip():
            raise ValueError(
                f"it was made for another tokenizer. It has token {token} as {text[:40]!r}, "
                f"and the model has it as {own!r}. {rebuild}"
            )
