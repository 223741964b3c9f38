"""A tokenizer of a hundred words, and files to give it."""

from pathlib import Path

WORDS = ["<s>", "</s>", "<unk>", "<0x41>", *(f"w{index}" for index in range(90)), "你好", "世界", 'a"b', "asked"]
ID = {word: index for index, word in enumerate(WORDS)}


def save_tokenizer(words, folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    return tokenizer


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)
