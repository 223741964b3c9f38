"""The work behind each move of the life cycle: borrow the weights, bind to the cache, capture."""

from contextlib import suppress
from dataclasses import replace

import torch

from graph_proposer.serving.report.advice import advise_on_buckets
from graph_proposer.serving.buckets import drafts_by_batch_size, setting_without_graphs
from graph_proposer.engine.cache import DraftCache
from graph_proposer.serving.drafters.alone import GraphDrafter
from graph_proposer.serving.drafters.in_step import InStepDrafter
from graph_proposer.engine.stock import Stock, StockDrafter
from graph_proposer.serving.options import Options
from graph_proposer.engine.handover import drafts_in_step, reason_in_draft, reason_in_settings
from graph_proposer.serving.heads import Heads
from graph_proposer.serving.lifecycle import Bound, Builder, Drafting, HandedOver, Loaded
from graph_proposer.engine.loading import recognize
from graph_proposer.engine.draft.description import describe
from graph_proposer.engine.draft.module import LoadedDraft
from graph_proposer.engine.platforms import platform_class
from graph_proposer.engine.ranks import tensor_parallel_ranks, with_data_parallel_ranks
from graph_proposer.serving.route import batches_left_to_stock
from graph_proposer.engine.draft.sampling import Sampling
from graph_proposer.serving.report.status import Status
from graph_proposer.selfcheck.schedule import Trials


class StartUp(Builder):
    def __init__(self, stock: Stock) -> None:
        self._speculator, self._config = stock.speculator, stock.speculator.vllm_config
        self.options = Options.parse(self._config.speculative_config.speculator_options)
        self._ranks = tensor_parallel_ranks()
        # Those that set up together and take the same steps down.
        is_in_step = drafts_in_step(self._config)
        self._peers = with_data_parallel_ranks(self._ranks, self._speculator) if is_in_step else self._ranks
        self._drafter_class = InStepDrafter if is_in_step else GraphDrafter
        self.platform = platform_class()(self._speculator, self.options, self._peers)
        self._without_graphs = setting_without_graphs(self._config, self.platform.backend)
        self.status = Status(self._speculator, self._ranks.rank, strict=self.options.strict)
        self.stock_drafter = StockDrafter(stock, self.platform, self.status)

        # Decided now, so that `strict` stops before any weights load. Announced later: vllm-ascend builds two of us.
        self._in_settings = reason_in_settings(self._config) or self.platform.reason_in_settings()
        if self._in_settings and self.options.strict:
            self.status.hand_over(self._in_settings)

    def load(self) -> Loaded | HandedOver:
        self.status.announce_settings()
        if self._in_settings:
            return self.status.hand_over(self._in_settings)
        draft = recognize(self._speculator.model)
        if draft is None:
            return self.status.hand_over("this draft architecture")
        if reason := reason_in_draft(describe(draft), self._config) or self.platform.reason_in_draft(draft):
            return self.status.hand_over(reason)
        with self.status.timing():
            heads, calls_layers_whole = self._borrow(draft)
            prepare = self.platform.prepare_backends
            if not self._without_graphs and (step := prepare(calls_layers_whole=calls_layers_whole)):
                self.status.step_down_for_good(step)
                del heads  # with any packed copy, before the next backend's kernels make theirs
                heads, _ = self._borrow(draft)
        if self._without_graphs:
            self.status.without_graphs(self._without_graphs)
        return Loaded(heads)

    def _borrow(self, draft: LoadedDraft) -> tuple[Heads, bool]:
        """And whether the round calls any of vLLM's layers whole."""
        sampling = None if self._speculator.draft_logits is None else Sampling(self._speculator, self.platform, draft)
        heads, calls_layers_whole = Heads(draft, self.platform, self._ranks, sampling), False
        # Now, so that vLLM counts any packed copy before it sizes the cache. If the kernels cannot be built, the
        # self-check meets the same error, and there all ranks step down together.
        with suppress(OSError, RuntimeError):
            calls_layers_whole = heads.on(0).weights.calls_layers_whole
        return heads, calls_layers_whole

    def profile(self, state: Loaded) -> None:
        torch.empty(self.platform.peak_bytes(state.heads.draft), dtype=torch.uint8, device=self._speculator.device)

    @torch.inference_mode()
    def bind(self, state: Loaded, *, has_served: bool) -> Bound | HandedOver:
        heads = state.heads
        cache = DraftCache(self._speculator, heads.draft.attentions, self.platform.readers)
        if self._peers.any(cache.obstacle is not None):  # the ranks' caches may differ in size
            return self.status.hand_over(cache.obstacle or "another rank's KV cache")
        # A connector may be writing any block of a live request.
        in_transfer = self._peers.any(has_served) and self._config.kv_transfer_config is not None
        may_borrow_blocks = self.platform.maps_cache_before_capture and not in_transfer
        trials = Trials(
            self._speculator,
            self.options,
            self.platform,
            self._peers,
            self.status,
            heads,
            cache,
            self.stock_drafter.planned_buckets,
        )
        with self.status.timing():
            dispatcher = trials.check_eagerly(may_borrow_blocks=may_borrow_blocks)
        if dispatcher is None:
            return self.status.failed_self_check(trials.steps[-1].reason)
        self.status.drafting("eager", [], trials.steps, self._without_graphs or "not_captured")
        return Bound(
            heads, self._drafter_class(dispatcher, cache, self.stock_drafter, self.platform, heads.sampling), trials
        )

    def stock_needs_graphs(self, state: Bound | Drafting) -> bool:
        if self._without_graphs:
            return False
        drafter, schedule = state.drafter, drafts_by_batch_size(self._config)
        ours = drafter.dispatcher.buckets if isinstance(state, Drafting) else state.trials.planned_buckets()
        # Stock writes the cache of a draft of several layers, in a step that wants no drafts as in one with a prompt.
        ingests_decodes = drafter.dispatcher.round.needs_prefill and 0 in schedule[1:]
        return bool(
            self.platform.stock_stands_by
            or drafter.leaves_some_steps_to_stock
            or ingests_decodes
            or batches_left_to_stock(schedule, ours, self.stock_drafter.planned_buckets())
        )

    @torch.inference_mode()
    def capture(self, state: Bound) -> Drafting | HandedOver:
        heads, drafter, backend = state.heads, state.drafter, "eager"
        if not self._without_graphs:
            with self.status.timing():
                if state.was_released:
                    heads.refresh()  # a copy must match what its source holds now, or the graphs fail their check
                backend, dispatcher = state.trials.capture()
            if self.platform.stock_has_graphs and not dispatcher.buckets and state.trials.steps:
                return self.status.without_any_graph(state.trials.steps[-1].reason)
            drafter = replace(drafter, dispatcher=dispatcher)
            self.status.captured(backend, dispatcher.buckets, state.trials.steps)
            if state.trials.retired:
                self.status.counts.retired(dispatcher.buckets)
            advise_on_buckets(
                self._config, dispatcher.buckets and [*dispatcher.buckets, *self.stock_drafter.planned_buckets()]
            )
        return Drafting(heads, drafter, state.trials, backend)

    @torch.inference_mode()
    def release(self, state: Drafting) -> Bound:
        """The check is not run again, because the next capture may come while the target's weights are discarded."""
        for bucket in state.drafter.dispatcher.buckets:
            state.drafter.dispatcher.drop(bucket)
        return Bound(state.heads, state.drafter, state.trials, was_released=True)

    def retire(self, state: Drafting) -> Drafting | HandedOver:
        return self.status.retired_every_graph() if self.platform.stock_has_graphs else state

    def audit_anew(self, state: Drafting) -> None:
        # Data-parallel ranks may hear of an update in different steps, and an audit needs all of them in the same one.
        if self._peers is self._ranks:
            state.trials.audit(state.drafter.dispatcher, first_rounds=True)
