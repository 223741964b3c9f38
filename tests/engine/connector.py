"""A layer-wise KV connector that records its calls. A layer's transfer arrives only once it is waited for."""

from typing import ClassVar

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class RecordingConnector(ExampleConnector):
    calls: ClassVar[list] = []  # a list of (hook, layer) for each step

    def register_kv_caches(self, kv_caches):
        self._caches, self._in_flight, self._outgoing = kv_caches, {}, []

    def bind_connector_metadata(self, connector_metadata):
        super().bind_connector_metadata(connector_metadata)
        self.calls.append([])

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        slots = [request.slot_mapping for request in self._get_connector_metadata().requests if not request.is_store]
        for name, cache in self._caches.items() if slots else ():
            blocks = torch.cat(slots).unique() // self._block_size
            self._in_flight[name] = blocks, cache[blocks]
            cache[blocks] = torch.nan

    def wait_for_layer_load(self, layer_name):
        self.calls[-1].append(("wait", layer_name))
        if layer_name in self._in_flight:
            blocks, pages = self._in_flight.pop(layer_name)
            self._caches[layer_name][blocks] = pages

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        self.calls[-1].append(("save", layer_name))
        assert kv_layer.data_ptr() == self._caches[layer_name].data_ptr() and attn_metadata is not None
        self._outgoing.append((layer_name, kv_layer.clone(), attn_metadata))

    def wait_for_save(self):
        while self._outgoing:
            super().save_kv_layer(*self._outgoing.pop())
