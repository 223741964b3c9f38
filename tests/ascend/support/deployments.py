"""The 54 speculative `vllm serve` commands for Qwen3 to Qwen3.8 and MiniMax-M3 in vllm-ascend 0.35.0rc1's tutorials.

They are reduced to what can bear on the draft, and commands that are then alike share a row:

- Kept: the chip, the kind of head, k, each kind of parallelism, FlashComm, the experts' settings, the cache's layout
  and dtype, the NZ format, what may be a graph, and the role and layer-wise mode of a KV connector.
- Any number of ranks above one becomes two. A command for "A2 or A3", or for no chip, counts as A2's.
- Left out: sizes, parsers, the network, how the target is compiled, and a connector's transport.

The tiny models differ from the real ones in more than size. Qwen3.5 has no prefix cache and no vision tower. Its linear
layers are in W8A8 whatever the command's format, and its experts are in 16 bits, so vllm-ascend does not use MegaMoe
for `enable_fused_mc2: 2`. MiniMax-M3's draft has a Qwen3-MoE for its target. test_sliding_engine.py gives it its own.
"""

import json
from typing import NamedTuple

# The kinds of head.
EAGLE3, DENSE, MOE, DSPARK = "EAGLE-3", "dense MTP", "MTP with experts", "DSpark"
# What may be a graph. The other values are those of cudagraph_mode.
EAGER, EAGER_DRAFT = "nothing", "the target"
PRODUCER, CONSUMER = "kv_producer", "kv_consumer"

FLASHCOMM = {"enable_flashcomm1": True}
SHARED_DP = FLASHCOMM | {"enable_shared_expert_dp": True}
OVERLAP = {"multistream_overlap_shared_expert": True}
RECOMPUTE = {"scheduler_config": {"recompute_scheduler_enable": True}}
FUSED = {"enable_fused_mc2": 1}
FUSED_2 = {"enable_fused_mc2": 2}
M3 = SHARED_DP | OVERLAP
M3_NZ = M3 | {"weight_nz_mode": 2}


class Deployment(NamedTuple):
    commands: int  # how many of the 54 it stands for
    chip: str
    head: str
    parallel: str = ""  # any of the words tp, dp, ep and pp
    additional: dict | None = None  # --additional-config
    graphs: str = "FULL_DECODE_ONLY"
    role: str | None = None
    cache: str | None = None  # "mxfp8", or "HND" for heads before positions
    k: int = 3
    is_layerwise: bool = False
    example: str | None = None  # a script in examples/ascend that gives the flags instead

    def flags(self, head_folder):
        method = {EAGLE3: "eagle3", DSPARK: "dspark"}.get(self.head, "qwen3_5_mtp")
        speculative = {"method": f"graph_{method}", "num_speculative_tokens": self.k}
        speculative |= {"model": head_folder} if head_folder else {}
        speculative |= {"enforce_eager": True} if self.graphs == EAGER_DRAFT else {}
        mode = "FULL_DECODE_ONLY" if self.graphs in (EAGER, EAGER_DRAFT) else self.graphs
        configs = {"speculative": speculative, "additional": self.additional, "compilation": {"cudagraph_mode": mode}}
        if self.role:
            configs["kv-transfer"] = {
                "kv_connector": "MooncakeConnectorV2",
                "kv_connector_module_path": "tests.ascend.support.connector",
                "kv_role": self.role,
                "kv_connector_extra_config": {"use_layerwise": self.is_layerwise},
            }
        flags = ["--quantization=ascend"]
        for name, config in configs.items():
            flags += [f"--{name}-config", json.dumps(config)] if config else []
        flags += ["--enable-expert-parallel"] if "ep" in self.parallel else []
        flags += ["--enforce-eager"] if self.graphs == EAGER else []
        flags += ["--kv-cache-dtype=mxfp8"] if self.cache == "mxfp8" else []
        flags += ["--disable-hybrid-kv-cache-manager"] if self.head == DSPARK else []
        return flags

    def rank_flags(self):
        names = {"tp": "tensor", "dp": "data", "pp": "pipeline"}
        return [f"--{name}-parallel-size=2" for word, name in names.items() if word in self.parallel]


_ = Deployment
SERVED = {
    "Qwen3-32B": _(1, "A2", EAGLE3, "tp"),
    "Qwen3-32B, eager draft": _(1, "A2", EAGLE3, "tp", graphs=EAGER_DRAFT),
    # Qwen3.5-27B, Qwen3.6-27B and Qwen3.8-27B.
    "27B": _(3, "A2", DENSE, "tp", example="serve-qwen3.8-27b.sh"),
    "27B, producer": _(1, "A3", DENSE, "tp", graphs=EAGER, role=PRODUCER),
    "27B, consumer": _(1, "A3", DENSE, "tp", RECOMPUTE, role=CONSUMER),
    "27B on the 950": _(1, "950", DENSE, additional=FLASHCOMM),
    "27B in MXFP8": _(2, "950", DENSE, additional=FLASHCOMM, cache="mxfp8", example="serve-qwen3.8-27b-950.sh"),
    "27B in MXFP8, producer": _(1, "950", DENSE, graphs=EAGER, role=PRODUCER, cache="mxfp8"),
    "27B in MXFP8, consumer": _(1, "950", DENSE, additional=RECOMPUTE, role=CONSUMER, cache="mxfp8"),
    # Qwen3.6-35B-A3B.
    "35B": _(1, "A2", MOE, "tp ep", OVERLAP, "FULL_AND_PIECEWISE"),
    "35B, producer": _(1, "A3", MOE, "tp", OVERLAP, "FULL_AND_PIECEWISE", PRODUCER, "HND"),
    "35B, consumer": _(1, "A3", MOE, "tp", OVERLAP, "FULL_AND_PIECEWISE", CONSUMER, "HND"),
    "35B on the 950": _(1, "950", MOE),
    "35B on the 950, producer": _(1, "950", MOE, graphs="PIECEWISE", role=PRODUCER, cache="HND"),
    "35B on the 950, consumer": _(1, "950", MOE, role=CONSUMER, cache="HND"),
    # Qwen3.5-397B-A17B.
    "397B on A2": _(2, "A2", MOE, "tp dp ep", OVERLAP),
    "397B on A2, producer": _(1, "A2", MOE, "tp ep", SHARED_DP, EAGER, PRODUCER),
    "397B on A2, consumer": _(1, "A2", MOE, "tp ep", RECOMPUTE, role=CONSUMER),
    "397B on A3": _(1, "A3", MOE, "tp ep", FLASHCOMM | FUSED, EAGER_DRAFT, example="serve-qwen3.5-397b.sh"),
    "397B on A3, producer": _(1, "A3", MOE, "tp ep", SHARED_DP | FUSED_2, EAGER, PRODUCER),
    "397B on A3, consumer": _(1, "A3", MOE, "tp dp ep", SHARED_DP | FUSED_2 | RECOMPUTE, role=CONSUMER),
    "397B on the 950": _(1, "950", MOE, "tp ep", FLASHCOMM | FUSED, example="serve-qwen3.5-397b-950.sh"),
    "397B in MXFP8, producer": _(1, "950", MOE, "tp ep", SHARED_DP, EAGER, PRODUCER, "mxfp8"),
    "397B in MXFP8, pool": _(1, "950", MOE, "tp ep", SHARED_DP, EAGER, PRODUCER, "mxfp8", is_layerwise=True),
    "397B in MXFP8, consumer": _(2, "950", MOE, "tp dp ep", SHARED_DP | RECOMPUTE, role=CONSUMER, cache="mxfp8"),
    # Qwen3.8-2.4T-A95B.
    "2.4T on A2": _(2, "A2", MOE, "tp dp ep", FUSED, k=1),
    "2.4T on A3": _(2, "A3", MOE, "tp dp ep", FUSED, k=1),
    # MiniMax-M3.
    "M3": _(5, "A3", DSPARK, "tp dp ep", M3_NZ, EAGER_DRAFT, k=7),
    "M3, consumer": _(2, "A3", DSPARK, "tp dp ep", M3_NZ, EAGER_DRAFT, CONSUMER, k=7),
    "M3 on the 950": _(1, "950", DSPARK, "tp dp ep", M3, EAGER_DRAFT, k=7),
    "M3 on the 950, producer": _(2, "950", DSPARK, "tp dp ep", M3, EAGER, PRODUCER, k=7),
    "M3 on the 950, consumer": _(2, "950", DSPARK, "tp dp ep", M3, EAGER_DRAFT, CONSUMER, k=7),
}
LEFT_TO_STOCK = {  # by the reason that the log gives
    "pipeline parallelism": _(2, "A3", DSPARK, "tp pp ep", M3_NZ, EAGER, PRODUCER, k=7),
    "the Ascend 310P": _(6, "310P", DENSE, k=1),
}
