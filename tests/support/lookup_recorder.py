"""A worker extension that records what lookup is given and returns, on any platform, and the checks of its record."""

import pickle
from collections import Counter
from typing import NamedTuple

import torch

from tests.support.inside import hand_over_of, skip_first_checks
from tests.support.lookup import PlainHistory, drafted, looked_up

SMALL_RING = 320


class Row(NamedTuple):
    request: str
    start: int  # the first position of the step
    states: torch.Tensor  # of the positions that survived
    head: list  # empty in an unfinished prefill, as is `drafts`
    drafts: list
    confidences: list
    num_verified: int

    @property
    def length(self):
        return self.start + len(self.states) + 1


class Arrival(NamedTuple):
    request: str
    prompt_length: int
    scope: object


class Finish(NamedTuple):
    requests: set


class LookupRecorder:
    """A worker that has another extension can be given each method as a function."""

    def shrink_the_ring(self):
        history = self.model_runner.speculator.proposer.lookup.history
        ring = history.ring
        history.ring = ring._replace(tokens=ring.tokens[:SMALL_RING], scopes=ring.scopes[:SMALL_RING])

    def start_recording(self):
        speculator, self.events = self.model_runner.speculator, []
        skip_first_checks(speculator)
        stock_class, heads = type(speculator), []
        if hasattr(speculator, "proposer"):
            proposer = speculator.proposer

            def draft(step):
                drafts = type(proposer)._draft(proposer, step)
                heads.append(drafts[:, : step.num_drafts])
                return drafts

            proposer._draft = draft

        def propose(*args, **kwargs):
            drafts = stock_class.propose(speculator, *args, **kwargs)
            head = heads.pop() if heads else drafts
            if not kwargs.get("dummy_run"):
                wanted = kwargs["num_speculative_tokens"]
                _note_rows(self, head[:, :wanted], drafts[:, :wanted], *args)
            return drafts

        def add_request(slot, request):
            scope = (request.sampling_params.extra_args or {}).get("history_scope")
            self.events.append(Arrival(_name(request.req_id), request.prompt_len, scope))
            stock_class.add_request(speculator, slot, request)

        def on_requests_finished(finished):
            running = self.model_runner.req_states.req_id_to_index
            self.events.append(Finish({_name(each) for each in finished if each in running}))
            stock_class.on_requests_finished(speculator, finished)

        speculator.propose, speculator.add_request = propose, add_request
        speculator.on_requests_finished = on_requests_finished

    def recording(self):
        speculator = self.model_runner.speculator
        counts = dict(speculator.proposer.counts.values) if hasattr(speculator, "proposer") else {}
        later_steps = getattr(getattr(speculator, "decode_cudagraph_manager", None), "graphs", {})
        tasks = {len(graph.tasks) for graph in later_steps.values() if hasattr(graph, "tasks")}
        report = {"events": self.events, "handed_over": hand_over_of(speculator), "counts": counts, "tasks": tasks}
        return pickle.dumps(report)


def _note_rows(worker, head, drafts, batch, metadata, slots, last, aux, num_sampled, num_rejected, *_):
    states, starts = torch.cat(aux or [last], -1).cpu(), batch.query_start_loc.tolist()
    confidences = worker.model_runner.speculator.draft_token_confidence_probs
    for row, request in enumerate(batch.req_ids):
        first, end = starts[row], starts[row + 1] - int(num_rejected[row])
        lists = [each[row].tolist() if num_sampled[row] else [] for each in (head, drafts, confidences)]
        verified = int(num_sampled[row] + num_rejected[row]) - 1
        worker.events.append(Row(_name(request), int(batch.positions[first]), states[first:end], *lists, verified))


def _name(request_id):
    return request_id.split("-")[0]


class Record:
    """`texts` has each request's prompt and answer. The requests must all have ended at their length limits."""

    def __init__(self, report, texts):
        self.report, self.texts = report, texts
        self.rows = [event for event in report["events"] if isinstance(event, Row)]

    def _drafts_within_the_text(self, event):
        """Whether there is a round at a request's end, or past it, is a matter of scheduling."""
        return isinstance(event, Row) and event.drafts and event.length < len(self.texts[event.request])

    def by_text(self, field):
        rows = filter(self._drafts_within_the_text, self.rows)
        return {tuple(self.texts[row.request][: row.length]): getattr(row, field) for row in rows}

    def assert_follows_the_rule(self, k, shortest, *, capacity=SMALL_RING, unnamed=None):
        """Returns how often each part of the rule decided. `unnamed` is the scope of a request that names none."""
        history, arrivals, seen = PlainHistory(capacity, k), {}, Counter()
        for event in self.report["events"]:
            if isinstance(event, Arrival):
                seen["resumed"] += arrivals.pop(event.request, None) is not None
                arrivals[event.request] = event._replace(scope=unnamed) if event.scope is None else event
            elif isinstance(event, Finish):
                for request, length, scope in [each for each in arrivals.values() if each.request in event.requests]:
                    if isinstance(scope, str) and scope:
                        history.add(scope, self.texts[request][:length], self.texts[request][length:])
            elif self._drafts_within_the_text(event):
                text, answers = self.texts[event.request][: event.length], history.of(arrivals[event.request].scope)
                assert event.drafts == drafted(text, event.head, k, shortest, answers=answers)
                is_replaced = looked_up(text, k, shortest, answers=answers) is not None
                seen["replaced"] += is_replaced
                seen["appended"] += not is_replaced and set(event.drafts[len(event.head) :]) - {text[-1]} != set()
                seen["from history"] += event.drafts != drafted(text, event.head, k, shortest)
                seen["long"] += len(event.states) > len(event.head) + 1 and event.num_verified > 0
            else:
                seen["chunks"] += not event.drafts
        return +(seen + Counter(laps=history.laps))

    def assert_head_matches(self, reference, *, tie=0.0, steps=None):
        """The head's drafts are the reference's, or just the first `steps` of them."""
        states, checked = {}, 0
        for row in self.rows:
            text = self.texts[row.request]
            # By prefix, because the target does not run again what the prefix cache holds.
            states |= {tuple(text[: at + 1]): x for at, x in enumerate(row.states, row.start) if at < len(text)}
            if self._drafts_within_the_text(row):
                head = row.head[:steps]
                history = torch.stack([states[tuple(text[: at + 1])] for at in range(row.length - 1)])
                scores = reference.scores(history, text[: row.length], head[:-1])
                assert (scores.max(1).values - scores[range(len(head)), head]).max() <= tie
                checked += 1
        assert checked >= 15
