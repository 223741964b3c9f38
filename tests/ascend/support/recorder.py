"""A worker extension that records what a speculator drafts inside vllm-ascend, and what each proposal costs."""

import pickle
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch_npu
from vllm.config import KVTransferConfig
from vllm_ascend import ascend_forward_context
from vllm_ascend.ascend_forward_context import MoECommType, get_mc2_mask
from vllm_ascend.attention.attention_v1 import AscendAttentionMetadataBuilder
from vllm_ascend.models.llama_eagle3_vwn import Eagle3VwnLlamaForCausalLM
from vllm_ascend.ops.vocab_parallel_embedding import VocabParallelMode

from graph_proposer.capture.host_sync import forbid_host_sync
from graph_proposer.engine.draft.module import architecture_of
from graph_proposer.engine.platforms import ascend
from graph_proposer.engine.stock_graphs import graph_managers
from tests.ascend.support import connector, launches, triton_on_cpu
from tests.ascend.support.rounded_context import RoundedContext
from tests.support.inside import (
    attentions_of,
    dispatcher_of,
    hand_over_of,
    head_of,
    set_up_again,
    skip_first_checks,
    state_of,
)
from tests.support.whole_text import WholeText


@contextmanager
def _counting(costs, has_host_tensors):
    """From outside, so that both speculators are counted alike."""
    with ExitStack() as patches:

        def count_calls(what, owner, name):
            original = getattr(owner, name)

            def counted(*args, **kwargs):
                costs[what] += 1
                return original(*args, **kwargs)

            patches.enter_context(mock.patch.object(owner, name, counted))

        count_calls("replays", torch_npu.npu.NPUGraph, "replay")
        count_calls("task updates", torch_npu.npu, "graph_task_update_begin")
        count_calls("metadata builds", AscendAttentionMetadataBuilder, "build")
        counter = patches.enter_context(launches.Launches(has_host_tensors))
        yield
    eager, in_graphs = counter.eager, counter.in_graphs
    costs["launches"], costs["eager launches"] = eager.total() + in_graphs.total(), eager.total()
    costs["eager projections"] = eager["mm"] + eager["addmm"]
    costs["eager cache writes"] = eager["npu_scatter_pa_kv_cache"]
    costs["int8 matmuls"] = eager["npu_weight_quant_batchmatmul"]
    print(f"eager: {dict(eager)}; in graphs: {dict(in_graphs)}")  # into the job's log


def _refusals(speculator):
    """What the loaded speculator says when one thing about its draft is different."""
    draft = state_of(speculator).heads.module
    model, layer, attention = draft.model, draft.layers[0], draft.attentions[0]
    pool = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}
    pools = [KVTransferConfig(**pool, kv_connector_extra_config={"use_layerwise": each}) for each in (False, True)]
    found = {}
    for name, *changes in (
        ("norm bias", (model.model.norm, "bias_loaded", True)),
        ("vocabulary", (model.lm_head, "tp_size", 8)),
        ("output layer over data ranks", (model.lm_head, "parallel_mode", VocabParallelMode.FINE_GRAINED)),
        ("MLP over data ranks", (layer.mlp.down_proj, "custom_op", object())),
        ("pool", (speculator.vllm_config, "kv_transfer_config", pools[0])),
        ("layer-wise pool", (speculator.vllm_config, "kv_transfer_config", pools[1])),
    ):
        with ExitStack() as patches:
            for change in changes:
                patches.enter_context(mock.patch.object(*change))
            reason = speculator.platform.reason_in_draft(draft.layers, unsharded=())
            found[name] = reason and reason.label
    loaded_class, model.__class__ = type(model), Eagle3VwnLlamaForCausalLM
    found["VWN head"], model.__class__ = None if architecture_of(model) else "this draft architecture", loaded_class
    routes = {"select_draft_moe_comm_routes": lambda tokens, _: (MoECommType.ALLTOALL if tokens > 8 else None, {})}
    with mock.patch.multiple(ascend, **routes):
        reason = speculator.platform.why_no_graph_holds
        token_counts = dispatcher_of(speculator).round.token_counts
        found["all-to-all from 9 tokens"] = [size for size in (2, 3, 8, 9) if any(map(reason, token_counts(size)))]
    heads_first = tuple(cache[:2].transpose(1, 2).contiguous() for cache in attention.kv_cache)
    with mock.patch.object(attention, "kv_cache", heads_first):
        found["reader for heads first"] = next(iter(speculator.platform.readers(attention)), None)
    return found


def _connector_calls(speculator):
    """Since it was last asked. A save is "early" if the layer's keys changed after it."""
    keys = {attention.layer_name: attention.kv_cache[0] for attention in attentions_of(speculator)}
    calls, connector.CALLS[:] = list(connector.CALLS), []
    return [
        (hook if saved is None or torch.equal(saved, keys[name][: len(saved)]) else "early", name)
        for hook, name, saved in calls
    ]


def _workspaces(graphs, counted):
    """For each that the graphs' attention has: its bytes, and whether it was there when vLLM sized the cache."""
    tasks = (task for graph in graphs for task in getattr(graph, "tasks", ()))
    storages = {task.launch.keywords["workspace"].untyped_storage() for task in tasks}
    return [(storage.nbytes(), storage in counted) for storage in storages]


@contextmanager
def _room_for_whole_texts():
    """The experts' mask has room for one step's tokens, and a whole text may have more."""
    mask = get_mc2_mask()
    with mock.patch.object(ascend_forward_context, "_reserved_mc2_mask", None if mask is None else mask.repeat(8)):
        yield


class Recorder:
    def stop_syncing_lengths(self):
        """As a model does whose attention reads the device's lengths. Then set the draft up again."""
        self.model_runner.model_state.can_skip_spec_cpu_length_sync = lambda: True
        set_up_again(self)

    def start_timing(self):
        speculator, self.seconds = self.model_runner.speculator, {}
        skip_first_checks(speculator)
        propose = type(speculator).propose

        def timed(batch, *args, **kwargs):
            torch_npu.npu.synchronize()
            start = time.perf_counter()
            drafts = propose(speculator, batch, *args, **kwargs)
            issued = time.perf_counter()
            torch_npu.npu.synchronize()
            if not batch.has_prefill:
                self.seconds.setdefault(batch.num_reqs, []).append((issued - start, time.perf_counter() - start))
            return drafts

        speculator.propose = timed

    def timings(self):
        """By batch size, each decode round's seconds until `propose` returned and until the device had finished."""
        return pickle.dumps(self.seconds)

    def start_recording(self, with_costs=True):
        """Counting the costs also forbids a wait for the device, which an audit needs."""
        speculator, self.steps = self.model_runner.speculator, []
        skip_first_checks(speculator)
        self.compiled_before = set(triton_on_cpu.compiled)
        propose, is_ours = partial(type(speculator).propose, speculator), hasattr(state_of(speculator), "heads")

        def recording(batch, metadata, slots, last, aux, num_sampled, num_rejected, *args, **kwargs):
            states, starts = torch.cat(aux or [last], -1).cpu(), batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
            contexts = batch.positions[starts[:-1]].tolist()
            wanted, costs = kwargs["num_speculative_tokens"], Counter()
            is_steady = not batch.has_prefill and wanted > 0
            connector.CALLS.clear()  # the target's
            with ExitStack() as modes:
                # Dynamo would compile again under a mode.
                if with_costs and getattr(state_of(speculator), "backend", None) != "torchair":
                    launches.put_on_device(
                        [last, aux, num_sampled, num_rejected, args, slots, [*speculator.model.parameters()]]
                    )
                    modes.enter_context(_counting(costs, has_host_tensors=not is_ours))
                    # Stock's prefill reads host tensors, which here look like the device's.
                    dispatcher = dispatcher_of(speculator)
                    if dispatcher and (is_steady or not dispatcher.round.needs_prefill):
                        modes.enter_context(forbid_host_sync())
                drafts = propose(batch, metadata, slots, last, aux, num_sampled, num_rejected, *args, **kwargs)
            rejected = num_rejected.tolist()
            rows = [
                {
                    "request": request_id.split("-")[0],
                    "context": contexts[row],
                    "states": states[starts[row] : starts[row + 1] - rejected[row]].clone(),
                    "rejected": rejected[row],
                    "drafts": drafts[row, : wanted if num_sampled[row] else 0].tolist(),
                }
                for row, request_id in enumerate(batch.req_ids)
            ]
            self.steps.append(
                {
                    "rows": rows,
                    "steady": is_steady,
                    "padded": batch.num_reqs_after_padding > batch.num_reqs,
                    "costs": dict(+costs),
                    "host_contexts": speculator.platform.host_context_lens(batch).tolist() if is_ours else None,
                    "connector": _connector_calls(speculator) if is_ours and with_costs else None,
                    "batch_class": type(batch).__name__,
                }
            )
            return drafts

        speculator.propose = recording

    @torch.inference_mode()
    @_room_for_whole_texts()
    def shortfalls(self, texts):
        """How far each draft's score is below the best, by vllm-ascend's draft module run on the whole text."""
        speculator, histories, found = self.model_runner.speculator, {}, []
        reference = RoundedContext if attentions_of(speculator)[0].kv_cache_dtype == "mxfp8" else WholeText
        module = reference(speculator.model, attentions_of(speculator), speculator.vllm_config)
        shift, device = head_of(speculator).shift, speculator.device
        for row in (row for step in self.steps for row in step["rows"]):
            history, text = histories.setdefault(row["request"], []), texts[row["request"]]
            history[row["context"] :] = row["states"]
            if not row["drafts"] or len(history) >= len(text):
                continue
            # Of a prompt's chunk, the round takes the last k + 1 positions as fresh ones.
            module.context = max(row["context"], len(history) + row["rejected"] - speculator.num_speculative_steps - 1)
            tokens = text[shift : len(history) + 1]
            hidden = module.combine(torch.stack(history).to(device)) if shift else None
            for draft in row["drafts"]:
                result = module(torch.tensor(tokens, device=device), hidden, speculator.max_model_len - 1)
                (scores,) = module.logits(result.state[None])
                found.append(float(scores.max() - scores[draft]))
                tokens, hidden = [*tokens, draft], torch.cat([hidden, result.hidden[None]]) if shift else None
        return found

    def recording(self):
        """Pickled here, since a worker's reply takes only a few types."""
        speculator, config = self.model_runner.speculator, self.vllm_config
        graph_mode = config.compilation_config.cudagraph_mode.name
        report = {
            "steps": self.steps,
            "classes": [type(each).__name__ for each in (self.model_runner, speculator, speculator.block_tables)],
            "draft_class": type(speculator.model).__name__,
            "target_architecture": config.model_config.hf_config.architectures[0],
            "hidden_size": config.model_config.get_hidden_size(),
            "settings": (speculator.num_speculative_steps, config.model_config.max_model_len, graph_mode),
            "stock_graphs": len(next(iter(graph_managers(speculator).values())).graphs),
            "attn_architecture": getattr(speculator, "attn_architecture", None),
            "handed_over": hand_over_of(speculator),
            "compiled_at_start_up": {name for name, *_ in self.compiled_before},
            "compiled_in_requests": triton_on_cpu.compiled - self.compiled_before,
        }
        if dispatcher := dispatcher_of(speculator):
            graphs = [getattr(replay, "__self__", None) for replay in dispatcher._graphs.values()]
            state, reader = state_of(speculator), dispatcher.round.readers[0]
            report |= {
                "refusals": _refusals(speculator) if report["draft_class"].startswith("AscendEagle3") else None,
                "backend": getattr(state, "backend", "eager"),
                "why_not_torchair": speculator.platform.why_not_torchair(),
                "operators": type(head_of(speculator).operators).__name__,
                "reader": type(reader).__name__,
                "peak_bytes": state.heads.module.peak_bytes(),
                "workspaces": _workspaces(graphs, getattr(self, "counted_by_vllm", ())),
                "layers": [attention.layer_name for attention in attentions_of(speculator)],
                "cache": (tuple(reader.keys.shape), reader.keys.stride()),
                "block_sizes": speculator.block_tables.block_sizes,
                "plain_weights": not head_of(speculator).weights.calls_layers_whole,
                "buckets": dispatcher.buckets,
                "replays": dispatcher.counts.of("replays").total(),
                "fallbacks": set(dispatcher.counts.of("fallbacks")),
                "on_runners_stream": [
                    getattr(g, "update_stream", 0) is self.model_runner.update_stream for g in graphs
                ],
            }
        return pickle.dumps(report)
