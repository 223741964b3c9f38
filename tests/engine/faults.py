"""Faults to plant in a live engine. Each takes pytest's monkeypatch, and one in a graph may take a bucket."""

from copy import copy
from dataclasses import replace
from functools import partial

import torch

from graph_proposer.capture.replay import ReplayBackend
from graph_proposer.families.eagle3.maths import Eagle3
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.attention.tail import PlainTail
from graph_proposer.round.head import Head
from graph_proposer.round.operators.portable import Operators
from tests.support.swap import swapped

PLATFORM = "graph_proposer.engine.platforms.default"  # by name, since it imports vLLM
OPERATORS_FOR = "graph_proposer.serving.platform.operators_for"


def in_capture(change, monkeypatch, bucket=None):
    """`change` takes the buffers and a monkeypatch that lasts for the capture, and may return other buffers."""
    capture = ReplayBackend.capture

    def faulty(self, function, buffers, lengths):
        with monkeypatch.context() as meanwhile:
            changed = change(buffers, meanwhile) if bucket in (None, len(lengths)) else None
            return capture(self, function, changed or buffers, lengths)

    monkeypatch.setattr(ReplayBackend, "capture", faulty)


def frozen(field):
    return partial(in_capture, lambda buffers, _: buffers._replace(**{field: getattr(buffers, field).clone()}))


def _stale_mask(buffers, meanwhile):
    """Attention sees rejected positions too. The slots and the newest row are still right."""
    of_fresh = PlainTail.of_fresh
    every = torch.full_like(buffers.dropped, buffers.token_ids.shape[1])
    meanwhile.setattr(
        PlainTail, "of_fresh", lambda k, v, shape, *rest: of_fresh(k, v, shape._replace(num_visible=every), *rest)
    )


def _frozen_length(buffers, meanwhile):
    lengths = buffers.context_lens()
    meanwhile.setattr(type(buffers), "context_lens", lambda self: lengths)


def _unmapped_drafts(buffers, meanwhile):
    meanwhile.setattr(Head, "pick", lambda self, x: self._best(x))


def raising(error):
    """Returns a fault that raises part of the way through the round, with some of its collectives still to come."""

    def fail(*args):
        raise error

    return partial(in_capture, lambda buffers, meanwhile: meanwhile.setattr(PlainTail, "extended", fail))


frozen_length = partial(in_capture, _frozen_length)
frozen_table = frozen("block_table")
stale_mask = partial(in_capture, _stale_mask)
unmapped_drafts = partial(in_capture, _unmapped_drafts)
exception = raising(RuntimeError("operator not supported\nsecond line"))
out_of_memory = raising(torch.OutOfMemoryError("tried to allocate 2 GiB"))


def in_weights(change, monkeypatch):
    build = Eagle3.__init__
    monkeypatch.setattr(
        Eagle3, "__init__", lambda self, weights, *rest: build(self, replace(weights, **change(weights)), *rest)
    )


def ignored(flag, default=False):
    return partial(in_weights, lambda weights: {flag: default})


wrong_d2t = partial(in_weights, lambda weights: {"d2t": weights.d2t.roll(len(weights.d2t) // 2).clamp(max=100)})


class ReaderOfItsOwn(GatherReader):
    """Stands for a device's reader, which has a portable one below it."""

    def open(self, context):
        return super().open(self.distort(context))

    def distort(self, context):
        return context


def in_reader(distort, monkeypatch):
    monkeypatch.setattr(f"{PLATFORM}.reader_for", lambda backend, keys, values: ReaderOfItsOwn(keys, values))
    monkeypatch.setattr(ReaderOfItsOwn, "distort", staticmethod(distort))


def reader_that_stops_at(length):
    return partial(in_reader, lambda context: context._replace(lengths=context.lengths.clamp(max=length)))


sound_reader = partial(in_reader, lambda context: context)
# This reader is right when it runs eagerly, but a graph freezes its lengths.
reader_of_host_lengths = partial(
    in_reader, lambda context: context._replace(lengths=torch.tensor(context.host_lengths, dtype=torch.int32))
)


def misreading(**changes):
    """Each keyword is a field of a Batch, with what a wrong reading of a real step makes of it."""

    def plant(monkeypatch):
        from graph_proposer.engine.cache import VllmCache

        read = VllmCache.batch

        def misread(*args, **kwargs):
            batch = read(*args, **kwargs)
            return batch._replace(**{field: change(getattr(batch, field)) for field, change in changes.items()})

        monkeypatch.setattr(VllmCache, "batch", misread)

    return plant


class KernelsWithoutRotation(Operators):
    def rotary(self, table, interleaved):
        rotary = super().rotary(table, interleaved)
        rotary.rotate = lambda x, cos, sin: x
        return rotary


def faulty_kernels(monkeypatch):
    monkeypatch.setattr(OPERATORS_FOR, lambda *args: KernelsWithoutRotation())


def freeze_stocks_length(worker, manager, on_rank=None):
    """In that manager's graphs, attention keeps the lengths of the capture. A new capture mends them."""
    from graph_proposer.host.attention import SdpaImpl

    attend = SdpaImpl.forward

    def forward(impl, layer, query, key, value, cache, metadata, *args, **kwargs):
        metadata = copy(metadata)
        metadata.seq_lens = metadata.seq_lens.clamp(max=metadata.max_query_len)
        return attend(impl, layer, query, key, value, cache, metadata, *args, **kwargs)

    def frozen(replay):
        with swapped(SdpaImpl, "forward", forward):
            replay()

    if on_rank in (None, worker.rank):
        for graph in getattr(worker.model_runner.speculator, manager).graphs.values():
            graph.replay = partial(frozen, graph.replay)
