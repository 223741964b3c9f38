"""A block draft on a rig, with no vLLM. Its layers lie side by side in the rig's one cache, as more KV heads."""

from functools import partial

from graph_proposer.families.dflash.maths import DFlash, DFlashWeights
from graph_proposer.families.dflash.round import BlockRound
from graph_proposer.families.dspark.maths import DSpark, DSparkWeights
from graph_proposer.round.attention.gather import GatherReader
from graph_proposer.round.dispatcher import Dispatcher
from graph_proposer.round.dummy_run import dummy_run
from graph_proposer.round.operators.portable import Operators
from graph_proposer.round.sharding import VocabShard
from tests.support.blocks import BlockReference, random_block
from tests.support.heads import dense_of, layer_of, random_head, weights_of
from tests.support.rig import MAX_NUM_REQS, Rig
from tests.support.simulation import Simulation


def _head(checkpoint, cos_sin, operators):
    config, tensors = checkpoint
    config = config | config.get("dflash_config", {})
    dense, layers = partial(dense_of, tensors), range(config["num_hidden_layers"])
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or [None for _ in layers]]
    windows = [config["sliding_window"] if is_sliding else None for is_sliding in slides]
    blocks = [layer_of(tensors, f"layers.{index}", windows[index]) for index in layers]
    fields = {
        **{name: VocabShard(dense(name), 0, len(dense(name).weight)) for name in ("embed_tokens", "lm_head")},
        **{name: tensors[f"{name}.weight"] for name in ("norm", "hidden_norm")},
        **{"layers": blocks, "fc": dense("fc"), "d2t": tensors.get("d2t"), "cos_sin": cos_sin},
        **{"eps": config["rms_norm_eps"], "num_heads": config["num_attention_heads"]},
        "states_width": tensors["fc.weight"].shape[1],
        "mask_token_id": config["mask_token_id"],
        "causal": [config.get("causal", is_sliding) for is_sliding in slides],
        "sample_from_anchor": config.get("sample_from_anchor", False),
    }
    if "markov_rank" not in config:
        return DFlash(DFlashWeights(**fields), operators)
    markov = {"markov_w1": tensors["markov_head.markov_w1.weight"], "markov_w2": dense("markov_head.markov_w2")}
    return DSpark(DSparkWeights(**fields, **markov), operators)


def block_simulation(
    method, k, backend=None, buckets=(), *, config=None, reader=GatherReader, operators=None, host_slack=0, **settings
):
    """`settings` are the rig's."""
    draft = random_block(method, own=("embed_tokens", "lm_head"), **config or {})
    kv_heads, shape = draft.config["num_key_value_heads"], ("head_dim", "max_position_embeddings")
    sizes = {name: draft.config[name] for name in shape}
    rig = Rig(random_head(**sizes, num_key_value_heads=kv_heads * draft.config["num_hidden_layers"]), k, **settings)
    draft = draft.to(rig.device, rig.dtype)
    head = _head(draft, weights_of(rig.checkpoint).cos_sin, operators or Operators())
    readers = [reader(*pair) for pair in zip(rig.keys.split(kv_heads, 2), rig.values.split(kv_heads, 2), strict=True)]
    round = BlockRound(head, readers, k=k, max_num_reqs=MAX_NUM_REQS, max_blocks=rig.max_blocks, window=rig.window)
    rig.dispatcher = Dispatcher(round)
    if backend is not None:
        dummy_run(rig.dispatcher, backend, buckets, show_progress=False)
    simulation = Simulation(rig, host_slack=host_slack)
    simulation.reference, simulation.states_width = BlockReference(draft, None, k), head.weights.states_width
    return simulation
