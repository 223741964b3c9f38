"""Has stock's speculator make only `head_steps` drafts, while vLLM schedules and verifies k.

Asking stock for fewer drafts is not enough, since its graphs hold all the steps that they were captured with. Lowering
its k is not enough either, since the target still hands it up to k + 1 positions of each request.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any

from graph_proposer.engine.patches import Patch
from graph_proposer.serving.options import Options


def head_steps_of(spec: Any) -> int:
    return Options.parse(spec.speculator_options).head_steps or int(spec.num_speculative_tokens)


def with_speculative_config(vllm_config: Any, spec: Any) -> Any:
    changed = copy(vllm_config)
    changed.speculative_config = spec
    return changed


class ShortHead:
    """If `head_steps` is k, it changes nothing."""

    def __init__(self, speculator: Any, vllm_config: Any) -> None:
        self._speculator = speculator
        self._vllm_config = vllm_config
        self._spec = vllm_config.speculative_config
        self._k = self._spec.num_speculative_tokens
        self._steps = head_steps_of(self._spec)
        self._is_short = self._steps < self._k
        self._is_block = self._spec.speculator_config.projects_context_kv
        is_watermarked = vllm_config.watermark_config is not None and self._spec.draft_sample_method == "probabilistic"
        if self._is_short and is_watermarked:
            raise ValueError(
                "speculator_options.head_steps would weaken the watermark, which lives in probabilistic drafts and not "
                "in looked-up ones. Remove head_steps."
            )

    def build_stock(self, initialize: Callable[[Any], None]) -> None:
        """Calls stock's constructor with a VllmConfig.

        A block's length shapes the draft's layers, its attention metadata and its buffers. So a block draft is built
        short, and gets k back wherever it faces the target.
        """
        if not (self._is_short and self._is_block):
            return initialize(self._vllm_config)
        speculator, short = self._speculator, self._shortened(self._vllm_config)

        def with_all_k(method: Callable[..., Any], *args: Any) -> Any:
            with Patch.NUM_STEPS.setting(self._k, speculator):
                return method(*args)

        Patch.VALIDATE_CONFIG.wrap(partial(_validate_with, self._spec, in_place_of=short.speculative_config))
        Patch.INIT_DRAFT_LOGITS.wrap(with_all_k, speculator)
        Patch.GRAPH_CONTEXT_ROWS.wrap(with_all_k, speculator)
        initialize(short)
        narrow = Patch.CONFIDENCES.get(speculator)
        Patch.CONFIDENCES.set(narrow.new_zeros(len(narrow), self._k), speculator)

    def check_draft(self) -> None:
        """Call it once the draft has loaded. vLLM's code for single models may sample in kernels of its own."""
        model = self._speculator.model
        has_own_sampler = type(model).__module__.startswith("vllm.models.") or hasattr(model, "sample_sequential")
        if self._is_short and self._is_block and has_own_sampler and self._speculator.draft_logits is not None:
            raise ValueError(
                f"speculator_options.head_steps could bias sampled text, since {type(model).__name__} stores its "
                'logits as if its block were k long. Remove head_steps, or set "draft_sample_method" to "greedy".'
            )

    def shorten_graphs(self) -> None:
        """Call it once stock has made its graph managers. That of the first step keeps its k + 1 rows a request."""
        if self._is_short and not self._is_block:
            manager = self._speculator.decode_cudagraph_manager
            Patch.GRAPH_CONFIG.set(self._shortened(Patch.GRAPH_CONFIG.get(manager)), manager)
            if self._steps == 1:  # there are no later steps
                Patch.PLANNED_GRAPHS.get(manager).clear()

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Is entered whenever stock captures or drafts."""
        speculator = self._speculator
        with ExitStack() as stack:
            if self._is_short:
                confidences = Patch.CONFIDENCES.get(speculator)[:, : self._steps]
                stack.enter_context(Patch.CONFIDENCES.setting(confidences, speculator))
                stack.enter_context(Patch.NUM_STEPS.setting(self._steps, speculator))
            yield

    def _shortened(self, vllm_config: Any) -> Any:
        spec = copy(self._spec)
        spec.num_speculative_tokens = self._steps
        return with_speculative_config(vllm_config, spec)


def _validate_with(spec: Any, validate: Callable[[Any], None], vllm_config: Any, *, in_place_of: Any) -> None:
    """Stock derives its draft's config from the short one. Validating that sets parts which the target shares."""
    if vllm_config.speculative_config is not in_place_of:
        return validate(vllm_config)
    vllm_config.speculative_config = spec
    validate(vllm_config)
    vllm_config.speculative_config = in_place_of
