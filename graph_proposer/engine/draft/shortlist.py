"""Lets a draft pick among the listed tokens only, by giving it an output layer of those rows.

The layer takes effect inside the draft's own logits processor. So stock's drafting, probabilistic drafts and the
self-check all see the same logits: of full width, with -inf off the list. The round borrows the short layer itself.
The full layer is never changed, since the target may share it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.tokenizers import cached_tokenizer_from_config

from graph_proposer.engine.draft.context import forward_context, tensor_of
from graph_proposer.engine.patches import Patch
from graph_proposer.engine.platforms.default import VllmPlatform
from graph_proposer.errors import cause
from graph_proposer.round.ranks import RankGroup
from graph_proposer.serving.shortlist import read_shortlist

logger = init_logger("vllm.graph_proposer")


def listed_ids(path: Path | None, vllm_config: Any) -> list[int]:
    if path is None:
        return []
    model = vllm_config.model_config
    return read_shortlist(path.expanduser(), model.get_vocab_size(), cached_tokenizer_from_config(model))


def _refusal(because: str) -> ValueError:
    return ValueError(f"speculator_options.shortlist cannot be used, because {because}. Leave the option out.")


class ShortLayer:
    """The listed rows of one output layer. They are split evenly over the ranks again, since common ids are low."""

    def __init__(self, full: Any, width: int, has_bias: bool, ids: Sequence[int], model: Any, ranks: RankGroup) -> None:
        """`width` is that of the full layer's logits, which a head's `d2t` then maps to the target's tokens."""
        self._full, self._ids, self._model, self._ranks, self._width = full, ids, model, ranks, width
        self.size, device = len(self._listed()[0]), full.weight.device
        if not self.size:
            raise _refusal("none of its tokens is in the head's own vocabulary")
        with torch.device(device):
            self.layer = ParallelLMHead(self.size, full.embedding_dim, has_bias, full.weight.dtype, prefix="shortlist")
            self.rows = torch.empty(self.size, dtype=torch.int64)  # in the full layer
            self.d2t = torch.empty(self.size, dtype=torch.int64)  # offsets to the target's ids, as a head has them
            self._places = torch.empty(width, dtype=torch.int64)  # each full row's index among ours
            self._is_unlisted = torch.empty(width, dtype=torch.bool)
        if any(getattr(full, name, None) != getattr(self.layer, name, None) for name in ("tp_size", "parallel_mode")):
            raise _refusal("the draft's output layer is split otherwise than by tensor parallelism")
        self.refresh()

    @torch.inference_mode()
    def refresh(self) -> None:
        """Recomputes the rows and indices in place, for the graphs. A deep sleep loses both, and `d2t` may change."""
        rows, tokens = self._listed()
        if len(rows) > self.size:
            message = "The head now has %d of the shortlist's tokens, and drafts %d of them until the next start."
            logger.warning(message, len(rows), self.size)
        if not len(rows):
            raise _refusal("none of its tokens is in the head's own vocabulary")
        order = torch.arange(self.size, device="cpu")
        kept = order.clamp(max=len(rows) - 1)  # a row that is there twice changes no draft
        places = torch.full((self._width,), -1, device="cpu")
        places[rows[: self.size]] = order[: len(rows)]
        self.rows.copy_(rows[kept])
        self.d2t.copy_(tokens[kept] - order)
        self._places.copy_(places.clamp(min=0))
        self._is_unlisted.copy_(places < 0)
        for name in ("weight", "bias") if self.layer.bias is not None else ("weight",):
            self._copy_rows(tensor_of(getattr(self._full, name)), tensor_of(getattr(self.layer, name)))

    def widened(self, logits: Tensor) -> Tensor:
        return logits.index_select(-1, self._places).masked_fill_(self._is_unlisted, -torch.inf)

    def share_of(self, logits: Tensor) -> Tensor:
        """The columns that the full layer gives on this rank. Our own rows are split otherwise."""
        held = self._full.shard_indices
        share = logits[..., held.org_vocab_start_index : held.org_vocab_end_index]
        return F.pad(share, (0, self._full.num_embeddings_per_partition - share.shape[-1]), value=-torch.inf)

    def _listed(self) -> tuple[Tensor, Tensor]:
        """On the host: the full layer's rows whose tokens are listed, and those tokens."""
        d2t, rows = getattr(self._model, "draft_id_to_target_id", None), torch.arange(self._width, device="cpu")
        tokens = rows if d2t is None else rows + tensor_of(d2t).cpu()[: self._width]  # it also maps any padding
        is_listed = torch.isin(tokens, torch.tensor(self._ids, device="cpu"))
        return rows[is_listed], tokens[is_listed]

    def _copy_rows(self, source: Tensor, shard: Tensor) -> None:
        """For each rank in turn, all offer the rows that they hold and zeros for the rest, and the sum is its shard."""
        held = self._full.shard_indices
        shard.zero_()
        for rank, wanted in enumerate(self.rows.split(len(shard))):
            local = wanted - held.org_vocab_start_index
            offer = source.index_select(0, local.clamp(0, len(source) - 1))
            offer.view(len(wanted), -1).masked_fill_(((local < 0) | (local >= held.num_org_elements))[:, None], 0)
            rows = self._ranks.sum(offer)
            if rank == self._ranks.rank:
                shard[: len(rows)] = rows


class Shortlist:
    def __init__(self, speculator: Any, platform: VllmPlatform, target: Any, ids: Sequence[int]) -> None:
        """Call it as the draft loads, so that vLLM counts the copy among the weights."""
        self.layers: dict[Any, ShortLayer] = {}  # by the full layer. MTP with several modules may have several
        self._platform = platform
        calls, model = _calls_for_logits(speculator), speculator.model
        for processor, full, has_bias in calls:
            if because := _why_unusable(speculator, platform, target, processor, full):
                raise _refusal(because)
            short = ShortLayer(full, processor.org_vocab_size, has_bias, ids, model, platform.ranks)
            self.layers[full] = short
            logger.info("The draft picks among %d of its %d tokens.", short.size, processor.org_vocab_size)
        for processor in {processor for processor, *_ in calls}:
            Patch.LOGITS.wrap(self._logits, processor)
            Patch.TOP_TOKENS.wrap(self._top_tokens, processor)
            Patch.TOP_K_TOKENS.wrap(self._top_k_tokens, processor)

    def refresh(self) -> None:
        for short in self.layers.values():
            short.refresh()
            self._platform.note_new_values(short.layer)

    def only_layer(self) -> ShortLayer:
        """A draft that our round serves has one output layer."""
        (short,) = self.layers.values()
        return short

    # The processor's methods, under vLLM's names for their arguments. `own` is the method that each replaces.

    def _logits(
        self,
        own: Callable[..., Tensor | None],
        lm_head: Any,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        if not (short := self.layers.get(lm_head)):
            return own(lm_head, hidden_states, embedding_bias, skip_gather)
        logits = own(short.layer, hidden_states, short.layer.bias)
        if logits is None:
            return None
        return short.share_of(short.widened(logits)) if skip_gather else short.widened(logits)

    def _top_tokens(
        self, own: Callable[..., Tensor], lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None = None
    ) -> Tensor:
        if not (short := self.layers.get(lm_head)):
            return own(lm_head, hidden_states, embedding_bias)
        # While a graph warms up, a collective may return anything.
        return short.rows[own(short.layer, hidden_states, short.layer.bias).clamp(0, short.size - 1)]

    def _top_k_tokens(
        self,
        own: Callable[..., tuple[Tensor, Tensor]],
        lm_head: Any,
        hidden_states: Tensor,
        k: int,
        embedding_bias: Tensor | None = None,
        **settings: bool,
    ) -> tuple[Tensor, Tensor]:
        if not (short := self.layers.get(lm_head)):
            return own(lm_head, hidden_states, k, embedding_bias, **settings)
        ids, scores = own(short.layer, hidden_states, k, short.layer.bias, **settings)
        return short.rows[ids.clamp(0, short.size - 1)], scores


class _Called(Exception):
    """Ends a call for logits once it has shown what it would use."""


@torch.inference_mode()
def _calls_for_logits(speculator: Any) -> list[tuple[Any, Any, bool]]:
    """Returns each processor, its output layer and whether it adds a bias. Their names vary, so we watch a call."""

    def note(processor: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Any = None, **_: Any) -> None:
        raise _Called(processor, lm_head, embedding_bias is not None)

    calls = []
    states = torch.zeros(1, speculator.hidden_size, dtype=speculator.dtype, device=speculator.device)
    with ExitStack() as stack, forward_context(speculator.vllm_config, 1):
        for processor in (each for each in speculator.model.modules() if isinstance(each, LogitsProcessor)):
            stack.enter_context(Patch.LOGITS.setting(partial(note, processor), processor))
        for step in range(speculator.num_speculative_steps):
            try:
                speculator.compute_draft_logits(states, step)
            except _Called as called:
                calls.append(called.args)
            except Exception as error:
                raise _refusal(f"the draft's output layer was not found ({cause(error)})") from error
            else:
                raise _refusal("the draft computes its logits without vLLM's logits processor")
    return list(dict.fromkeys(calls))


def _why_unusable(speculator: Any, platform: VllmPlatform, target: Any, processor: Any, full: Any) -> str | None:
    if not isinstance(full, VocabParallelEmbedding) or processor.logits_as_input:
        return "the draft's output layer is not one of vLLM's own"
    if not platform.has_rows(full):
        return "the draft's output layer is quantized or packed, and rows cannot be cut out of it"
    if any(processor is each for each in target.modules()):
        return "the draft shares its logits processor with the target"
    is_reduced = processor.org_vocab_size < 0.99 * speculator.vllm_config.model_config.get_vocab_size()  # not padding
    if is_reduced and getattr(speculator.model, "draft_id_to_target_id", None) is None:
        return "the draft has a vocabulary of its own and no d2t"
    return None
