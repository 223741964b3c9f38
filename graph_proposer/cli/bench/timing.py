"""Fair timing on a noisy machine."""

import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from graph_proposer.host import clock
from graph_proposer.kernels.cpu.build import cpu_kernels

PROBE_BYTES = 256 << 20  # larger than a last-level cache
Key = TypeVar("Key", bound=Hashable)


class Timing(NamedTuple):
    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float

    @staticmethod
    def of(seconds: Sequence[float]) -> "Timing":
        return Timing(*(1e3 * np.quantile(seconds, [0.5, 0.25, 0.75])).tolist())


Timings = tuple[dict[Key, Timing], float]  # of each contender, and the memory's bandwidth in bytes a millisecond


class Stopwatch:
    """Contenders take turns, since runs made one after the other can differ by half.

    Each turn starts with cold caches, as a round does after the target's step. The probes that evict the caches also
    measure the bandwidth.
    """

    def __init__(self, device: torch.device, backend: str, rounds: int) -> None:
        self._device = device
        self._rounds = rounds
        matrix = torch.ones(PROBE_BYTES // 4 // 2048, 2048, device=device)
        # The fastest of these counts, so that a slow library cannot flatter the floor.
        self._probes: list[Callable[[], object]] = [matrix.sum, lambda: matrix @ matrix[0]]
        if backend == "inductor":
            kernels = cpu_kernels()
            panels = matrix.view(-1, 2048, kernels.layout()[0])
            is_narrow = torch.zeros(1, dtype=torch.bool, device=device)
            self._probes.append(lambda: kernels.packed_linear_max(matrix[:1], panels, is_narrow, None, len(matrix)))

    def seconds(self, call: Callable[[], object]) -> float:
        self._wait()
        start = clock.now()
        call()
        self._wait()
        return clock.now() - start

    def take_turns(
        self, contenders: Mapping[Key, Callable[[], object]], resets: Sequence[Callable[[], None]] = ()
    ) -> Timings[Key]:
        """`resets` are called after each turn, and are not timed."""
        names = list(contenders)
        samples: dict[Key, list[float]] = {name: [] for name in names}
        reads: dict[Callable[[], object], list[float]] = {}
        probes = cycle(self._probes)
        for turn in range(1 + self._rounds):  # the first only warms up
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                probe = next(probes)
                reads.setdefault(probe, []).append(self.seconds(probe))
                samples[name].append(self.seconds(contenders[name]))
                for reset in resets:
                    reset()
        fastest_read_ms = 1e3 * min(map(statistics.median, reads.values()))
        return {name: Timing.of(seconds[1:]) for name, seconds in samples.items()}, PROBE_BYTES / fastest_read_ms

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
