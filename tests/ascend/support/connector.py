"""A KV connector that moves nothing, and notes each call that a layer makes."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.attention_fence import reset_attention_load_gate

CALLS = []  # (hook, layer, a copy of the layer's keys if it is being saved)


class NotingConnector(KVConnectorBase_V1, SupportsHMA):
    def wait_for_layer_load(self, layer_name):
        CALLS.append(("wait", layer_name, None))
        # As vllm-ascend's pool does, for a save that it starts early.
        reset_attention_load_gate().on_attention_enter = lambda: CALLS.append(("attention", "", None))

    def on_kv_cache_written(self, layer_name=""):
        CALLS.append(("written", layer_name, None))

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        assert attn_metadata.num_actual_tokens
        CALLS.append(("save", layer_name, kv_layer[0][:8].clone()))

    def start_load_kv(self, forward_context, **kwargs):
        pass

    def wait_for_save(self):
        pass

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        pass

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None


class MooncakeConnectorV2(NotingConnector):
    """vllm-ascend decides by a connector's name whether it can move a quantized cache."""

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config):
        return extra_config["use_layerwise"]
