"""A tiny target whose text is predictable, and heads that get none, some or all of it right."""

import json

import torch
from safetensors.torch import save_file

from tests.support.heads import TINY, Checkpoint, random_head

HIDDEN, VOCAB, LAYERS = TINY["hidden_size"], TINY["vocab_size"], 8


def save(checkpoint, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config))
    save_file({name: tensor.contiguous() for name, tensor in checkpoint.tensors.items()}, folder / "model.safetensors")
    return str(folder)


def save_with_tokenizer(checkpoint, folder):
    """A token is a byte, and token 0 ends a text."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(BPE({name: byte for byte, name in (bytes_to_unicode() | {0: "<end>"}).items()}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return save(checkpoint, folder)


def target():
    """A Qwen3 whose next token is a fixed permutation of the last, while its hidden states depend on the context."""
    generator = torch.Generator().manual_seed(1)
    embedding = torch.randn(VOCAB, HIDDEN, generator=generator)
    tensors = {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": embedding[torch.randperm(VOCAB, generator=generator)] / HIDDEN**0.5,
    }
    linears = {
        "self_attn.q_proj": (128, 64), "self_attn.k_proj": (64, 64), "self_attn.v_proj": (64, 64),
        "self_attn.o_proj": (64, 128), "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96),
    }  # fmt: skip
    norms = {"input_layernorm": 64, "post_attention_layernorm": 64, "self_attn.q_norm": 32, "self_attn.k_norm": 32}
    for layer in range(LAYERS):
        for name, shape in linears.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.randn(shape, generator=generator) * 0.05
        for name, width in norms.items():
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.ones(width)
    config = TINY | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": LAYERS}
    return Checkpoint(config, tensors)


def perfect_head():
    """Attends to its own position, copies that token's embedding out, and applies the target's output layer."""
    config, tensors = random_head(draft_vocab_size=VOCAB)
    embedding_only = torch.eye(HIDDEN, 2 * HIDDEN)
    by_head = torch.eye(HIDDEN).view(2, 32, HIDDEN).repeat_interleave(2, 0).flatten(0, 1)  # two queries to a KV head
    tensors = {name: torch.ones_like(tensor) if "norm" in name else tensor for name, tensor in tensors.items()}
    return Checkpoint(
        # The residual would otherwise carry each step's token into the next at full strength.
        config | {"norm_before_residual": True},
        tensors
        | {
            "embed_tokens.weight": target().tensors["model.embed_tokens.weight"],
            "lm_head.weight": target().tensors["lm_head.weight"],
            "midlayer.self_attn.q_proj.weight": 3 * by_head @ embedding_only,
            "midlayer.self_attn.k_proj.weight": embedding_only,
            "midlayer.self_attn.v_proj.weight": embedding_only.clone(),
            "midlayer.self_attn.o_proj.weight": 10 * by_head.T,
        },
    )


def partial_head():
    """The perfect head, with enough of a random one mixed in that the context decides many drafts."""
    (config, perfect), (_, noise) = perfect_head(), random_head(draft_vocab_size=VOCAB)
    weights = {"midlayer.self_attn.q_proj.weight": 0.2, "midlayer.self_attn.o_proj.weight": 0.11}
    return Checkpoint(
        config, perfect | {name: perfect[name] * gain + noise[name] / 2 for name, gain in weights.items()}
    )


def without_shared(checkpoint):
    """As a head is saved that borrows the target's embedding and output layer."""
    shared = ("embed_tokens.weight", "lm_head.weight")
    return checkpoint._replace(tensors={name: x for name, x in checkpoint.tensors.items() if name not in shared})


def chain(checkpoint, first, length):
    """Returns the text that `target()` writes from the token `first` on."""
    following = (checkpoint.tensors["model.embed_tokens.weight"] @ checkpoint.tensors["lm_head.weight"].T).argmax(1)
    tokens = [first]
    while len(tokens) < length:
        tokens.append(int(following[tokens[-1]]))
    return tokens
