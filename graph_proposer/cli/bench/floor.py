"""The bytes that a round must read from memory. Over the bandwidth, they give the least time that it can take."""

from graph_proposer.families.dflash.maths import DFlashWeights
from graph_proposer.families.dspark.maths import DSparkWeights
from graph_proposer.families.eagle3.maths import Eagle3Weights
from graph_proposer.round.base import Round
from graph_proposer.round.operators.cpu import ScreenedMax
from graph_proposer.round.operators.portable import Dense


class Floor:
    """Weights count at the width that we keep them in, however narrow that is."""

    def __init__(self, round: Round, backend: str, quantization: str | None, window: int | None) -> None:
        self._has_cpu_kernels = backend == "inductor"
        self._is_int8 = quantization is not None
        self._window = window
        weights = round.head.weights
        passes = 1 if isinstance(weights, DFlashWeights) else round.k  # through the decoder layers

        linears = [
            x for each in weights.layers for x in (each.qkv_proj, each.o_proj, each.gate_up_proj, each.down_proj)
        ]
        output = weights.lm_head.layer
        may_screen = self._has_cpu_kernels and not isinstance(weights, DSparkWeights)  # which needs all logits
        if may_screen and isinstance(output, Dense) and ScreenedMax.suits(output):
            output_bytes = output.weight.numel()
        else:
            output_bytes = self._bytes_of(output)
        fc_reads = 1 if isinstance(weights, Eagle3Weights) else passes
        self._weight_bytes = (
            passes * (sum(map(self._bytes_of, linears)) + output_bytes)
            + fc_reads * self._bytes_of(getattr(weights, "fc", None))
            + round.k * self._bytes_of(getattr(weights, "markov_w2", None))
        )

        kv_heads = round.readers[0].keys.shape[2]
        head_dim = weights.head_dim or weights.cos_sin.shape[1]
        self._bytes_a_position = passes * len(weights.layers) * 2 * kv_heads * head_dim * weights.cos_sin.itemsize

    def bytes(self, num_reqs: int, context: int) -> int:
        return self._weight_bytes + num_reqs * min(context, self._window or context) * self._bytes_a_position

    def _bytes_of(self, layer: object) -> int:
        """A layer that is not a plain matrix counts as nothing."""
        if not isinstance(layer, Dense):
            return 0
        weight = layer.weight
        if self._is_int8:
            return weight.numel()
        if not self._has_cpu_kernels:
            return weight.nbytes
        fits_bfloat16 = all(rows.bfloat16().to(rows).equal(rows) for rows in weight.split(256))
        return weight.numel() * (2 if fits_bfloat16 else 4)
