"""The sizes of well-known drafts."""

from typing import NamedTuple


class Shape(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    draft_vocab: int  # of an EAGLE-3 head. Every other family scores the whole vocabulary
    vocab: int
    method: str = "eagle3"  # unless --method names another


SHAPES = {
    "tiny": Shape(64, 4, 2, 32, 96, 128, 256),
    "small": Shape(576, 9, 3, 64, 1536, 8192, 49152),  # for SmolLM2-135M
    "large": Shape(2048, 32, 4, 128, 6144, 32000, 151936),  # Qwen3-30B-A3B's
    "large-full": Shape(2048, 32, 4, 128, 6144, 151936, 151936),  # with the whole vocabulary, as an MTP head has
    "llama-8b": Shape(4096, 32, 8, 128, 14336, 32000, 128256),
    "dflash-tiny": Shape(64, 4, 2, 32, 96, 256, 256, "dflash"),
    "dflash-small": Shape(576, 9, 3, 64, 1536, 49152, 49152, "dflash"),
    "dflash-4b": Shape(2560, 32, 8, 128, 9728, 151936, 151936, "dflash"),  # z-lab/Qwen3-4B-DFlash-b16
}
