"""The work behind each move of the life cycle: borrow the weights, bind to the cache, and capture.

Under `strict`, this is where a hand-over or a step down stops the engine.
"""

import logging
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from graph_proposer.capture.backend import BACKENDS
from graph_proposer.capture.buckets import fit_buckets, thin_buckets
from graph_proposer.reasons import Failure, HandOver
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.selfcheck.audit import Audit
from graph_proposer.selfcheck.fallback_order import Parts, StepDown
from graph_proposer.selfcheck.picks import GreedyPicks
from graph_proposer.selfcheck.schedule import SelfCheck
from graph_proposer.serving.drafters.alone import RoundDrafter
from graph_proposer.serving.drafters.lockstep import LockstepDrafter
from graph_proposer.serving.heads import Heads
from graph_proposer.serving.live_check import LiveCheck
from graph_proposer.serving.platform import Platform
from graph_proposer.serving.report.advice import advise_on_buckets
from graph_proposer.serving.report.status import Status
from graph_proposer.serving.route import batches_left_to_stock, default_buckets
from graph_proposer.serving.settings import Settings
from graph_proposer.serving.states import Bound, Drafting, HandedOver, Loaded, SelfCheckResult
from graph_proposer.serving.stock import DraftCache, DraftModule, StockDraft

logger = logging.getLogger("vllm.graph_proposer")

FIRST_ROUNDS = 2  # of each bucket. They are audited after a weight update, and if the probes were not conclusive


class Setup:
    def __init__(self, settings: Settings, stock: StockDraft, platform: Platform, status: Status) -> None:
        self.settings = settings
        self._stock = stock
        self._platform = platform
        self._status = status
        self.live_check = LiveCheck(stock, platform, status.counts)
        if settings.hand_over:
            self._refuse_if_strict(settings.hand_over)  # now, before any weights load

    def load(self) -> Loaded | HandedOver:
        module = self.settings.hand_over or self._stock.module()
        if isinstance(module, HandOver):
            return self._hand_over(module)
        with self._status.timing():
            heads, calls_layers_whole = self._borrow(module)
            if reason := self.settings.no_graphs:
                logger.info("graph-proposer drafts eagerly, with no graphs, because of %s.", reason.label)
            elif step_down := self._platform.prepare_backends(calls_layers_whole=calls_layers_whole):
                self.step_down_for_good(step_down)
                del heads  # and any packed copy, before the next backend's kernels make theirs
                heads, _ = self._borrow(module)
        return Loaded(heads)

    def profile(self, state: Loaded) -> None:
        """Shows vLLM's memory profile what the round will need."""
        torch.empty(state.heads.module.peak_bytes(), dtype=torch.uint8, device=self._stock.device)

    @torch.inference_mode()
    def bind(self, state: Loaded, *, has_served: bool) -> Bound | HandedOver:
        heads, platform = state.heads, self._platform
        cache = heads.module.open_cache()
        fails_on_any_rank = platform.peers.any(isinstance(cache, HandOver))  # the ranks' caches may differ in size
        if isinstance(cache, HandOver):
            return self._hand_over(cache)
        if fails_on_any_rank:
            return self._hand_over(HandOver.OTHER_RANKS_CACHE)

        self_check = self._self_check(heads, cache, has_served=platform.peers.any(has_served))
        with self._status.timing():
            parts, step_downs = self_check.check_round()
        if parts and parts.kernels and platform.needs_its_kernels and self.settings.options.backend == "auto":
            because = f"{step_downs[-1].because}, and without them the round is slower than stock's"
            parts, step_downs = None, [StepDown(Failure.KERNELS, "stock", because)]
        self._step_down(step_downs)
        if parts is None:
            return self._leave_to_stock(step_downs[-1].reason.label, "failed")

        logger.info("graph-proposer's round matches vLLM's draft module.")
        platform.note_who_drafts(is_our_round=True)
        self.live_check.reset()
        drafter_class = LockstepDrafter if self.settings.drafts_in_lockstep else RoundDrafter
        drafter = drafter_class(self_check.create_dispatcher(parts), cache, self._stock, heads.sampler)
        return Bound(heads, drafter, self_check, parts, step_downs, retired=set())

    def stock_needs_graphs(self, state: Bound | Drafting) -> bool:
        """Whether any step may go to stock, with the graphs that we have or, before the capture, plan to have."""
        settings, platform, drafter = self.settings, self._platform, state.drafter
        if settings.no_graphs:
            return False
        # A check of real rounds may retire any graph of ours, and vLLM cannot capture once it serves.
        is_audited = bool(settings.options.audit) or not platform.maps_cache_before_capture
        may_retire = is_audited or self.live_check.has_doubted
        # Stock writes the cache of a draft of several layers, in a step that wants no drafts as in one with a prompt.
        ingests_decodes = drafter.dispatcher.round.needs_prefill and 0 in settings.schedule[1:]
        if drafter.leaves_some_steps_to_stock or (platform.stock_has_graphs and (may_retire or ingests_decodes)):
            return True
        ours = drafter.dispatcher.buckets if isinstance(state, Drafting) else self._planned_buckets(state)
        return bool(batches_left_to_stock(settings.schedule, ours, self._stock.graphs.planned_buckets()))

    @torch.inference_mode()
    def capture(self, state: Bound) -> Drafting | HandedOver:
        if self.settings.no_graphs:
            return Drafting(state, state.drafter, "eager", state.step_downs)
        with self._status.timing():
            if state.was_released:
                state.heads.refresh()  # a copy must match what its source holds now, or the graphs fail their check
            buckets = self._planned_buckets(state)
            graphs = state.self_check.capture(state.parts, self._platform.backends(), buckets, self.settings.schedule)
        self._step_down(graphs.step_downs)
        self._status.log_table(graphs.table)
        if self._platform.needs_its_graphs and graphs.step_downs and not graphs.dispatcher.buckets:
            reason = graphs.step_downs[-1].reason
            self._step_down([StepDown(reason, "stock", "none of its graphs has passed")])
            return self._leave_to_stock(reason.label, "failed")

        drafter = replace(state.drafter, dispatcher=graphs.dispatcher)
        drafting = Drafting(state, drafter, graphs.backend, [*state.step_downs, *graphs.step_downs])
        self._start_audit(drafting, first_rounds=0 if graphs.is_conclusive else FIRST_ROUNDS)
        captured = graphs.dispatcher.buckets
        seconds = self._status.start_up_seconds
        logger.info("graph-proposer captured buckets %s on %s in %.1f s.", captured, graphs.backend, seconds)
        advise_on_buckets(self.settings, captured, self._stock.graphs.planned_buckets())
        return drafting

    @torch.inference_mode()
    def release(self, state: Drafting) -> Bound:
        """Drops the graphs. The round is not checked again, since the target's weights may be discarded by then."""
        for bucket in state.drafter.dispatcher.buckets:
            state.drafter.dispatcher.drop(bucket)
        return replace(state.bound, was_released=True)

    def follow_weights(self, state: Loaded | Bound | Drafting) -> bool:
        """Lets the graphs see new values. Returns False if they cannot, because a weight has moved."""
        if state.heads.have_moved():
            logger.info("graph-proposer sets the draft up again, because a reload has moved its weights.")
            return False
        state.heads.refresh()
        self.live_check.note_update()
        # Data-parallel ranks may hear of an update in different steps, and an audit needs all of them in the same one.
        if isinstance(state, Drafting) and not self.settings.drafts_in_lockstep:
            self._start_audit(state, first_rounds=FIRST_ROUNDS)
        return True

    def without_graphs_left(self, state: Drafting) -> Drafting | HandedOver:
        """Audits have retired the last graph. An audit never stops a server, so `strict` has no say."""
        if not self._platform.needs_its_graphs:
            return state
        logger.warning("graph-proposer has no graph left, so vLLM's stock %s speculator drafts.", self.settings.method)
        return self.retire_round(state)

    def retire_round(self, state: Bound | Drafting) -> HandedOver:
        """Hands over to stock, because our round has failed on live traffic."""
        return self._leave_to_stock(Failure.AUDIT.label, "stepped_down" if state.step_downs else "passed")

    def note_late_hand_over(self) -> None:
        """Stock cannot capture now, since that would write over the inputs of the step that is under way."""
        if self._platform.stock_has_graphs and not self._stock.graphs.buckets:
            logger.warning(
                "The stock speculator takes over with no graphs, since vLLM cannot capture during a step. Restart the "
                "server, with speculator_options.audit to have stock's graphs captured beside ours."
            )

    def step_down_for_good(self, step_down: StepDown) -> None:
        """Records a step down that is taken as the weights load, and that no later check or capture undoes."""
        self._step_down([step_down])
        self._status.lasting_step_down = step_down

    def _borrow(self, module: DraftModule) -> tuple[Heads, bool]:
        """Returns the heads, and whether their round calls any of vLLM's layers whole."""
        heads = Heads(module, self._platform)
        # The first head is built now, so that vLLM counts any packed copy before it sizes the cache. If the kernels
        # cannot be built, the self-check meets the same error, and there all ranks step down together.
        with suppress(OSError, RuntimeError):
            return heads, heads.on(0).weights.calls_layers_whole
        return heads, False

    def _self_check(self, heads: Heads, cache: DraftCache, *, has_served: bool) -> SelfCheck:
        platform, reference = self._platform, heads.module.reference()
        may_be_in_transfer = has_served and self.settings.has_kv_connector  # any block of a live request
        first_layers = [readers[0] for readers in cache.readers]
        return SelfCheck(
            kernels=list(heads.kernels),
            readers=[each.name for each in first_layers],
            create_dispatcher=partial(self._create_dispatcher, heads, cache),
            comparison=heads.module.architecture.comparison(reference),
            picks=heads.sampler or GreedyPicks(reference.logits),
            has_quantized_layers=heads.module.is_quantized,
            ranks=platform.peers,
            max_model_len=self._stock.max_model_len,
            window=self.settings.options.window,
            may_borrow_blocks=platform.maps_cache_before_capture and not may_be_in_transfer,
            create_backend=platform.create_backend,
            capturing=platform.capturing,
            used_memory=platform.used_memory,
        )

    def _create_dispatcher(self, heads: Heads, cache: DraftCache, parts: Parts) -> Dispatcher:
        round = heads.module.architecture.round(
            heads.on(parts.kernels),
            cache.readers[parts.reader],
            k=self.settings.k,
            head_steps=self.settings.head_steps,
            max_num_reqs=self.settings.max_num_reqs,
            max_blocks=cache.max_blocks,
            cache_groups=cache.cache_groups,
            window=self.settings.options.window,
        )
        return Dispatcher(round, self._status.counts, self._status.overflow)

    def _planned_buckets(self, state: Bound) -> list[int]:
        settings, graphs = self.settings, self._stock.graphs
        wanted = settings.options.buckets
        if wanted is None:
            wanted = default_buckets(settings, graphs.target_buckets(), graphs.planned_buckets())
            limit = BACKENDS[self._platform.backends()[0]].max_default_buckets
            if limit and len(wanted) > limit:
                self._status.say_once(
                    f"graph-proposer thins {len(wanted)} buckets to {limit}, since each adds to start-up. "
                    "Set speculator_options.buckets to choose."
                )
                wanted = thin_buckets(wanted, limit)
        sizes = fit_buckets(wanted, settings.max_num_reqs)
        impossible = {
            size: reason
            for size in sizes
            for num_tokens in state.drafter.dispatcher.round.token_counts(size)
            if (reason := self._platform.why_no_graph_holds(num_tokens))
        }
        if impossible:
            reason = impossible[max(impossible)]
            self._status.say_once(f"graph-proposer leaves out buckets {list(impossible)}: {reason}.")
        return [size for size in sizes if size not in impossible and size not in state.retired]

    def _start_audit(self, state: Drafting, *, first_rounds: int) -> None:
        dispatcher, every = state.drafter.dispatcher, self.settings.options.audit
        if every or first_rounds:
            judge = state.bound.self_check.judge_of(dispatcher)
            # Weakly, or the two would keep each other alive, and with them old graphs and a cache that vLLM has freed.
            owner = weakref.proxy(dispatcher)
            dispatcher.audit = Audit(owner, judge, every, first_rounds, self._stock.syncing, state.bound.retired.add)

    def _hand_over(self, reason: HandOver) -> HandedOver:
        self._refuse_if_strict(reason)
        label = self.settings.label_of(reason)
        message = "graph-proposer does not serve %s, so vLLM's stock %s speculator drafts."
        logger.warning(message, label, self.settings.method)
        return self._leave_to_stock(label, "not_run")

    def _leave_to_stock(self, label: str, self_check: SelfCheckResult) -> HandedOver:
        self._platform.note_who_drafts(is_our_round=False)
        return HandedOver(label, self_check)

    def _refuse_if_strict(self, reason: HandOver) -> None:
        if self.settings.options.strict:
            label = self.settings.label_of(reason)
            raise ValueError(f"graph-proposer does not serve {label}, and speculator_options.strict is set.")

    def _step_down(self, step_downs: Sequence[StepDown]) -> None:
        for each in step_downs:
            if self.settings.options.strict:
                raise ValueError(f"graph-proposer stops, because speculator_options.strict is set and {each.because}.")
            self._status.log_step_down(each)
