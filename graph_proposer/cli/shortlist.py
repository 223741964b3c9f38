"""List the tokens that your own texts use most, for speculator_options.shortlist."""

import argparse
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graph_proposer.cli.texts import Message, read_texts
from graph_proposer.shortlist import TOKEN_MAP_SUFFIXES, write_shortlist

HELD_OUT = 10  # one record in so many


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help="the target: a folder or a Hugging Face name")
    parser.add_argument(
        "texts", metavar="TEXT", type=Path, nargs="+", help="plain text, .jsonl or ShareGPT .json; best, its answers"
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
        """Tokens that no text has come by id, which for most tokenizers is the order of their frequency."""
        return sorted(tokens, key=lambda each: (each not in always, -self.answers[each], -self.prompts[each], each))


def run(args: argparse.Namespace) -> None:
    _check_paths(args.texts, args.output)
    tokenizer = _load_tokenizer(args)
    vocabulary = tokenizer.get_vocab()
    always, tokens = _always_kept(tokenizer, vocabulary), set(vocabulary.values())
    if not len(always) <= args.size <= len(tokens):
        raise ValueError(
            f"--size is {args.size}, and must be from {len(always)}, the special and byte tokens, "
            f"to {len(tokens)}, the whole vocabulary."
        )
    seen, held_out = _count(tokenizer, (each for path in args.texts for each in read_texts(path, by_line=False)))
    both = Usage(seen.answers + held_out.answers, seen.prompts + held_out.prompts)
    write_shortlist(args.output, both.ranking(always, tokens)[: args.size], tokenizer)

    used = both.answers + both.prompts
    print(f"Read {used.total():,} tokens, {len(used):,} of them distinct.")
    _print_coverage(seen.ranking(always, tokens), held_out.answers or held_out.prompts, args.size)
    print(f"Wrote {args.size:,} of {len(tokens):,} tokens to {str(args.output)!r}.")


def _check_paths(texts: list[Path], output: Path) -> None:
    if missing := [path for path in texts if not path.exists() or path.is_dir()]:
        raise ValueError(f"There is no file {str(missing[0])!r}.")
    if not output.parent.is_dir() or output.is_dir():
        raise ValueError(f"Cannot write {str(output)!r}: name a file in a folder that exists.")
    if output.exists() and any(map(output.samefile, texts)):
        raise ValueError(f"--output {str(output)!r} is one of the texts.")
    if output.suffix.lower() in TOKEN_MAP_SUFFIXES:
        raise ValueError(f"The list is plain text, and a name in {output.suffix} would be read as an SGLang token map.")


def _load_tokenizer(args: argparse.Namespace) -> Any:
    from transformers import AutoTokenizer

    from graph_proposer.checkpoint.report import cause

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            args.model, revision=args.revision, trust_remote_code=args.trust_remote_code
        )
    except Exception as error:
        raise ValueError(f"Cannot load the tokenizer of {args.model!r}: {cause(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a config alone
        raise ValueError(f"{args.model!r} has no tokenizer files.")
    return tokenizer


def _always_kept(tokenizer: Any, vocabulary: dict[str, int]) -> set[int]:
    """Special tokens end and structure an answer though no text shows them. Bytes spell what has no token."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    in_hex = [name for name in vocabulary if re.fullmatch("<0x[0-9A-F]{2}>", str(name))]
    bytes_ = (vocabulary[name] for name in in_hex or bytes_to_unicode().values() if name in vocabulary)
    return {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values(), *bytes_}


def _count(tokenizer: Any, records: Iterable[list[Message]]) -> tuple[Usage, Usage]:
    """A record is held out by its content, so that its copies are too."""
    seen, held_out = Usage(), Usage()
    for record in records:
        contents = [message.content for message in record]
        usage = seen if zlib.crc32("".join(contents).encode()) % HELD_OUT else held_out
        encoded = tokenizer(contents, add_special_tokens=False, verbose=False)["input_ids"]
        for message, ids in zip(record, encoded, strict=True):
            (usage.answers if message.role in ("assistant", None) else usage.prompts).update(ids)
    return seen, held_out


def _print_coverage(ranking: list[int], held_out: Counter[int], size: int) -> None:
    if not held_out:
        print("These are too few texts to hold some out, so the list's coverage is unknown.")
        return
    print(f"Share of {held_out.total():,} held-out tokens on a list made from the other texts:")
    for each in sorted({size // 4, size // 2, size, min(2 * size, len(ranking))} - {0}):
        share = sum(held_out[token] for token in ranking[:each]) / held_out.total()
        print(f"{each:>9,}  {share:6.1%}" + "  <- --size" * (each == size))
