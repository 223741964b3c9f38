"""Stand-alone draft models: ordinary language models that share only the target's tokenizer."""

from tokenizers import Tokenizer

from graph_proposer.checkpoint.config import Config
from graph_proposer.checkpoint.inventory import Tensors, holds
from graph_proposer.checkpoint.pair import Pair
from graph_proposer.checkpoint.policy import Finding
from graph_proposer.checkpoint.source import Source
from graph_proposer.families.family import FileRules

PLAIN_MODELS = "LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
_ANOTHER_DRAFT = 'Use a draft with the target\'s tokenizer, as "model" in --speculative-config.'


def _is_evident(head: Config, tensors: Tensors) -> bool:
    if holds(tensors, "model.fc"):  # an EAGLE head of either kind, saved with its module's prefix
        return False
    return holds(tensors, "model.embed_tokens") or holds(tensors, "model.language_model.embed_tokens")


def _check(pair: Pair) -> None:
    head, report = pair.head, pair.report
    size, target_size = head.vocab_size, pair.target.vocab_size
    pair.check_class(head.architecture, PLAIN_MODELS)
    pair.describe_sharing(own_embedding=True, own_lm_head=True)
    summary = f"{size} draft tokens for the target's {target_size}, no mapping"
    report.fact("vocabulary", summary, draft_size=size, target_size=target_size, has_d2t=False)
    if size != target_size:
        report.add(
            Finding.WRONG_VOCABULARY,
            f"The draft's vocab_size is {size}, but the target's is {target_size}, and vLLM needs them equal.",
            f"{_ANOTHER_DRAFT} If only the padding differs, resize the draft's embeddings.",
        )
    else:
        _check_tokenizers(pair)
    pair.describe_rope(shares_positions=False)
    pair.describe_memory(pair.tensors, head.num_layers)
    tensors = dict(pair.tensors)
    if head.get("tie_word_embeddings"):  # vLLM skips a stored copy
        tensors.pop("lm_head.weight", None)
    pair.take_inventory(tensors, optional="", guesses=pair.flipped("attention_bias", "mlp_bias"))


def _tokens(files: Source | None) -> dict[int, str]:
    """Returns the tokens by id, without the added ones, which a fine-tuned model is free to rename."""
    if files is None:
        return {}
    try:
        tokenizer = Tokenizer.from_file(str(files.download("tokenizer.json")))
    except Exception:  # a draft needs no tokenizer, and the library raises no class of its own
        return {}
    added = tokenizer.get_added_tokens_decoder()
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}


def _check_tokenizers(pair: Pair) -> None:
    own = _tokens(pair.head_files)
    targets = _tokens(pair.tokenizer_files) if own else {}
    shared = own.keys() & targets.keys()
    differing = [index for index in shared if own[index] != targets[index]]
    if len(differing) > len(shared) / 100:
        index = min(differing)
        pair.report.add(
            Finding.WRONG_VOCABULARY,
            f"{len(differing)} ids mean other tokens to the draft than to the target: {index} is {own[index]!r} to "
            f"the draft and {targets[index]!r} to the target.",
            _ANOTHER_DRAFT,
        )


RULES = FileRules(check=_check, is_evident=_is_evident, is_likely=lambda head: True)
