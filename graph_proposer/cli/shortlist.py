"""List the tokens that your own texts use most, for speculator_options.shortlist."""

import argparse
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from graph_proposer.cli.output_files import check_output, write_whole
from graph_proposer.cli.records import read_records
from graph_proposer.cli.records.left_out import LeftOut
from graph_proposer.cli.records.shapes import Record
from graph_proposer.errors import naming_failure
from graph_proposer.serving.shortlist import TOKEN_MAP_SUFFIXES, format_shortlist

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

HELD_OUT = 10  # one record in so many
PIECE = 20_000  # characters. A tokenizer takes hundreds of bytes for each character that it is given at once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help="the target: a folder or a Hugging Face name")
    parser.add_argument(
        "texts", metavar="TEXT", type=Path, nargs="+", help="plain text or JSON records; best, the model's answers"
    )
    parser.add_argument("--size", type=int, required=True, metavar="N", help="how many tokens to list")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--revision", help="of a MODEL on the Hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="for a tokenizer that brings its own code")


@dataclass
class Usage:
    """A draft predicts answers. What users wrote only says which tokens an answer may take up."""

    answers: Counter[int] = field(default_factory=Counter)
    prompts: Counter[int] = field(default_factory=Counter)

    def ranking(self, always: set[int], tokens: Iterable[int]) -> list[int]:
        """Returns the tokens, best first. Unused ones go by id, which for most tokenizers is by frequency."""
        return sorted(tokens, key=lambda each: (each not in always, -self.answers[each], -self.prompts[each], each))


def run(args: argparse.Namespace) -> None:
    _check_paths(args.texts, args.output)
    tokenizer = _load_tokenizer(args)
    vocabulary = tokenizer.get_vocab()
    tokens = set(vocabulary.values())
    always = _always_kept(tokenizer, vocabulary)
    if not len(always) <= args.size <= len(tokens):
        raise ValueError(
            f"--size is {args.size}, and must be from {len(always)}, the special and byte tokens, "
            f"to {len(tokens)}, the whole vocabulary."
        )
    seen, held_out = _count(tokenizer, _records(args.texts))
    both = Usage(seen.answers + held_out.answers, seen.prompts + held_out.prompts)
    write_whole(args.output, format_shortlist(both.ranking(always, tokens)[: args.size], tokenizer).encode())

    used = both.answers + both.prompts
    print(f"Read {used.total():,} tokens, {len(used):,} of them distinct.")
    if not both.answers:
        print("The texts hold only prompts. A draft predicts answers, so the list may cover less than is shown here.")
    sample = held_out.answers if both.answers else held_out.prompts
    if sample and (seen.answers or seen.prompts):
        _print_coverage(seen.ranking(always, tokens), sample, args.size)
    else:
        print("These are too few texts to hold some out, so the list's coverage is unknown.")
    print(f"Wrote {args.size:,} of {len(tokens):,} tokens to {str(args.output)!r}.")


def _check_paths(texts: list[Path], output: Path) -> None:
    if missing := [path for path in texts if not path.exists() or path.is_dir()]:
        raise ValueError(f"There is no file {str(missing[0])!r}.")
    check_output(output)
    if output.exists() and any(map(output.samefile, texts)):
        raise ValueError(f"--output {str(output)!r} is one of the texts.")
    if output.suffix.lower() in TOKEN_MAP_SUFFIXES:
        raise ValueError(f"The list is plain text, and a name in {output.suffix} would be read as an SGLang token map.")


def _load_tokenizer(args: argparse.Namespace) -> "Tokenizer":
    from transformers import AutoTokenizer

    with naming_failure(f"Cannot load the tokenizer of {args.model!r}"):
        tokenizer = AutoTokenizer.from_pretrained(
            args.model, revision=args.revision, trust_remote_code=args.trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a config alone
        raise ValueError(f"{args.model!r} has no tokenizer files.")
    return tokenizer


def _always_kept(tokenizer: "Tokenizer", vocabulary: dict[str, int]) -> set[int]:
    """Special tokens end and structure an answer though no text shows them. Bytes spell what has no token."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    in_hex = [name for name in vocabulary if re.fullmatch("<0x[0-9A-F]{2}>", str(name))]
    bytes_ = (vocabulary[name] for name in in_hex or bytes_to_unicode().values() if name in vocabulary)
    return {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values(), *bytes_}


def _records(paths: list[Path]) -> Iterator[Record]:
    """Yields the records that have text, and prints which ones each file has besides."""
    for path in paths:
        left_out = LeftOut()
        has_text = False
        for record in read_records(path, left_out, by_line=False):
            if record.prompts or record.answers:
                has_text = True
                yield record
            else:
                left_out.add(record.place, "it has no text")
        if not has_text:
            raise ValueError(f"{str(path)!r} holds no text. {left_out}")
        if left_out.count:
            print(f"{str(path)!r}: {left_out}")


def _count(tokenizer: "Tokenizer", records: Iterable[Record]) -> tuple[Usage, Usage]:
    """A record is held out by its content, so that its copies are too."""
    seen, held_out = Usage(), Usage()
    for record in records:
        usage = seen if zlib.crc32("".join(record.prompts + record.answers).encode()) % HELD_OUT else held_out
        for texts, counts in ((record.prompts, usage.prompts), (record.answers, usage.answers)):
            for piece in chain.from_iterable(map(_pieces, texts)):
                counts.update(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
    return seen, held_out


def _pieces(text: str) -> Iterator[str]:
    """Cuts a long text before a space, where a tokenizer would cut too. A text with no spaces is cut anywhere."""
    start = 0
    while len(text) - start > PIECE:
        space = text.rfind(" ", start + 1, start + PIECE)
        end = space if space > 0 else start + PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def _print_coverage(ranking: list[int], held_out: Counter[int], size: int) -> None:
    print(f"Share of {held_out.total():,} held-out tokens on a list made from the other texts:")
    for each in sorted({size // 4, size // 2, size, min(2 * size, len(ranking))} - {0}):
        share = sum(held_out[token] for token in ranking[:each]) / held_out.total()
        print(f"{each:>9,}  {share:6.1%}" + ("  <- --size" if each == size else ""))
