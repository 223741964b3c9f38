"""A worker extension that records what any speculator is given and returns."""

from contextlib import nullcontext
from pkgutil import resolve_name
from typing import NamedTuple

import torch

from graph_proposer.capture.host_sync import forbid_host_sync
from tests.support.inside import dispatcher_of, hand_over_of, skip_first_checks


class Proposal(NamedTuple):
    request_id: str
    start: int  # the first position of the step
    states: torch.Tensor  # of the positions that survived
    drafts: list
    num_rejected: int


class Recorder:
    def skip_first_checks(self):
        skip_first_checks(self.model_runner.speculator)

    def start_recording(self):
        speculator = self.model_runner.speculator
        self.proposals, self.steps, self.idle_steps = [], [], []
        propose = type(speculator).propose.__get__(speculator)

        def recording(batch, metadata, slots, last, aux, num_sampled, num_rejected, *args, **kwargs):
            dispatcher = dispatcher_of(speculator)
            before = dispatcher and (dispatcher.counts.of("replays").total(), dispatcher.counts.of("fallbacks").total())
            # A deep draft, or one given images, ingests through vLLM's attention, which here reads lengths.
            steady = not batch.has_prefill and kwargs["num_speculative_tokens"] > 0
            is_ours = dispatcher and (steady or not (dispatcher.round.needs_prefill or speculator.supports_mm_inputs))
            # Beside other data-parallel ranks, a steady step may go to stock or be audited on their account.
            with forbid_host_sync() if is_ours and kwargs["dp_sync_state"] is None else nullcontext():
                drafts = propose(batch, metadata, slots, last, aux, num_sampled, num_rejected, *args, **kwargs)
            wanted = kwargs["num_speculative_tokens"]
            if dispatcher:
                self.steps.append(
                    {
                        "steady": steady,
                        "num_reqs": batch.num_reqs,
                        "padded": batch.num_reqs_after_padding > batch.num_reqs,
                        "replays": dispatcher.counts.of("replays").total() - before[0],
                        "fallbacks": dispatcher.counts.of("fallbacks").total() - before[1],
                    }
                )
            states = torch.cat(aux or [last], -1)
            for row, request_id in enumerate(batch.req_ids):
                first, end = batch.query_start_loc_np[row : row + 2]
                rejected = int(num_rejected[row])
                kept = drafts[row, : wanted if num_sampled[row] else 0].tolist()
                start = int(batch.positions[first])
                self.proposals.append(Proposal(request_id, start, states[first : end - rejected], kept, rejected))
            return drafts

        def unless_idle(*args, **kwargs):
            if not kwargs.get("dummy_run"):
                return recording(*args, **kwargs)
            self.idle_steps.append(kwargs.get("num_speculative_tokens"))
            return propose(*args, **kwargs)

        speculator.propose = unless_idle

    def recording(self):
        speculator = self.model_runner.speculator
        dispatcher = dispatcher_of(speculator)
        return {
            "method": speculator.method,
            "draft_module": type(speculator.model).__module__,
            "proposals": self.proposals,
            "steps": self.steps,
            "idle_steps": self.idle_steps,
            "handed_over": hand_over_of(speculator),
            "buckets": dispatcher and dispatcher.buckets,
            "fallbacks": dispatcher and set(dispatcher.counts.of("fallbacks")),
            "stock_graphs": len(getattr(getattr(speculator, "prefill_cudagraph_manager", None), "graphs", ())),
        }

    def call(self, name, *args):
        """An engine in another process takes only the name of what to call."""
        return resolve_name(name)(self, *args)
