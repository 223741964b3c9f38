"""Fair timing on a noisy machine, and the floor that memory sets."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import torch

from graph_proposer.families.dflash.maths import DFlashWeights
from graph_proposer.families.eagle3.maths import Eagle3Weights
from graph_proposer.kernels.cpu.build import cpu_kernels
from graph_proposer.round.operators.cpu import ScreenedMax
from graph_proposer.round.operators.portable import Dense
from graph_proposer.round.weights import HeadWeights

Key = TypeVar("Key", bound=Hashable)
PROBE_BYTES = 256 << 20  # larger than a last-level cache


class Timing(NamedTuple):
    """In milliseconds."""

    median: float
    lower_quartile: float
    upper_quartile: float

    @staticmethod
    def of(seconds: list[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(
            seconds * 2, n=4, method="inclusive"
        )  # doubled: one sample is legal
        return Timing(1e3 * median, 1e3 * lower, 1e3 * upper)


class Stopwatch:
    """Contenders take turns, since runs made one after the other can differ by half. Each turn starts with cold
    caches, as a round does after the target's step. The reads that evict them also measure the bandwidth."""

    def __init__(self, device: torch.device, backend: str, clock: Callable[[], float] = time.perf_counter) -> None:
        self._device, self._clock = device, clock
        block = torch.ones(PROBE_BYTES // 4 // 2048, 2048, device=device)
        # The fastest of these counts, so that a slow library cannot flatter the floor.
        self._probes: list[Callable[[], object]] = [block.sum, lambda: block @ block[0]]
        if backend == "inductor":
            panels = block.view(-1, 2048, cpu_kernels().layout()[0])
            is_narrow = torch.zeros(1, dtype=torch.bool, device=device)
            self._probes.append(lambda: cpu_kernels().packed_linear_max(block[:1], panels, is_narrow, None, len(block)))

    def seconds(self, call: Callable[[], object]) -> float:
        self._wait()
        start = self._clock()
        call()
        self._wait()
        return self._clock() - start

    def take_turns(
        self, contenders: Mapping[Key, Callable[[], object]], rounds: int, reset: Callable[[], object] = lambda: None
    ) -> tuple[dict[Key, Timing], float]:
        """Each contender's timing, and the memory bandwidth in bytes a millisecond."""
        names = list(contenders)
        samples: dict[Key, list[float]] = {name: [] for name in names}
        reads: list[list[float]] = [[] for _ in self._probes]
        for turn in range(-1, rounds):  # the first warms up
            for place in range(len(names)):
                name, probe = names[(turn + place) % len(names)], (turn * len(names) + place) % len(reads)
                reset()
                reads[probe].append(self.seconds(self._probes[probe]))
                samples[name].append(self.seconds(contenders[name]))
        reset()
        fastest_read = min(Timing.of(seconds).median for seconds in reads if seconds)
        return {name: Timing.of(seconds[1:]) for name, seconds in samples.items()}, PROBE_BYTES / fastest_read

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()


class Floor:
    """The bytes that a round must read. Weights count at the width that we keep them in, however narrow."""

    def __init__(self, weights: HeadWeights, k: int, backend: str, quantization: str | None) -> None:
        def size(layer: object, is_screened: bool = False) -> int:
            if not isinstance(layer, Dense):
                return 0
            if quantization or is_screened:
                return layer.weight.numel()
            is_narrowed = backend == "inductor" and all(x.bfloat16().to(x).equal(x) for x in layer.weight.split(256))
            return layer.weight.numel() * (2 if is_narrowed else 4 if backend == "inductor" else layer.weight.itemsize)

        layers = [layer for b in weights.layers for layer in (b.qkv_proj, b.o_proj, b.gate_up_proj, b.down_proj)]
        output, is_dflash = weights.lm_head.layer, type(weights) is DFlashWeights  # DSpark needs all the logits
        is_screened = backend == "inductor" and is_dflash and isinstance(output, Dense) and ScreenedMax.suits(output)
        step = sum(map(size, layers)) + size(output, is_screened)
        self._passes = 1 if isinstance(weights, DFlashWeights) else k
        fc_reads = 1 if isinstance(weights, Eagle3Weights) else self._passes
        self._weights = fc_reads * size(getattr(weights, "fc", None)) + self._passes * step
        self._weights += k * size(getattr(weights, "markov_w2", None))
        self._head_bytes = (
            len(weights.layers) * (weights.head_dim or weights.cos_sin.shape[1]) * weights.cos_sin.itemsize
        )

    def bytes(self, cached_positions: int, kv_heads: int) -> int:
        return self._weights + self._passes * cached_positions * 2 * kv_heads * self._head_bytes
