"""A worker extension that has stock draft each step too, so that one engine compares a block draft with stock's."""

import pickle
from collections import Counter

import torch

from graph_proposer.capture.host_sync import forbid_host_sync
from tests.ascend.support import launches
from tests.ascend.support.recorder import _counting
from tests.support.inside import attentions_of, dispatcher_of, hand_over_of, head_of, skip_first_checks, state_of


class BlockRecorder:
    def start_recording(self):
        speculator, self.steps = self.model_runner.speculator, []
        skip_first_checks(speculator)
        propose = speculator.propose

        @torch.inference_mode()
        def recording(*args, **kwargs):
            batch, metadata, slots, _, aux, num_sampled, num_rejected, *_ = args
            launches.put_on_device([args[2:], [*speculator.model.parameters()]])
            ours, stocks, wanted = Counter(), Counter(), kwargs["num_speculative_tokens"]
            with _counting(ours, has_host_tensors=False), forbid_host_sync():
                drafts = propose(*args, **kwargs)
            # Stock writes the cache too, which would mend a fault of ours.
            written = [*(x[:8] for layer in attentions_of(speculator) for x in layer.kv_cache), *slots.values()]
            saved = [x.clone() for x in written]
            with _counting(stocks, has_host_tensors=True):
                stock_drafts = speculator.stock.own_propose(*args, **kwargs)
            for tensor, original in zip(written, saved, strict=True):
                tensor.copy_(original)

            states, starts, rejected = torch.cat(aux, -1).cpu(), batch.query_start_loc_np, num_rejected.tolist()
            rows = [
                {
                    "request": request_id.split("-")[0],
                    "context": int(batch.positions[starts[row]]),
                    "states": states[starts[row] : starts[row + 1] - rejected[row]].clone(),
                    "rejected": rejected[row],
                    "drafts": drafts[row].tolist() if num_sampled[row] and wanted else [],
                    "stock": stock_drafts[row].tolist(),
                }
                for row, request_id in enumerate(batch.req_ids)
            ]
            target = next(x for name, x in metadata.items() if name not in speculator.draft_attn_layer_names)
            self.steps.append(
                {
                    "rows": rows,
                    "steady": wanted and not batch.has_prefill,
                    "costs": dict(+ours),
                    "stock_costs": dict(+stocks),
                    "target_waited": target.seq_lens.untyped_storage() is batch.seq_lens.untyped_storage(),
                    "lengths": (target.seq_lens_list[: batch.num_reqs], batch.seq_lens[: batch.num_reqs].tolist()),
                }
            )
            return drafts

        speculator.propose = recording

    def recording(self):
        speculator = self.model_runner.speculator
        report = {"steps": self.steps, "handed_over": hand_over_of(speculator)}
        dispatcher = dispatcher_of(speculator)
        report |= {"backend": state_of(speculator).backend, "buckets": dispatcher.buckets}
        report |= {"fallbacks": set(dispatcher.counts.of("fallbacks")), "reader": dispatcher.round.readers[0].name}
        return pickle.dumps(report | {"operators": type(head_of(speculator).operators).__name__})
