"""Interleaved timing of several functions, for `mlkernels compare` and the benchmarks."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch

_MAX_ITERATIONS, _MAX_ROUNDS = 200, 25


class Samples(NamedTuple):
    """The timings of one function."""

    iterations: int
    """The number of back-to-back calls in a round."""
    seconds: list[float]
    """The time per call in each round."""

    @property
    def median(self) -> float:
        """The median of `seconds`."""
        return median(self.seconds)


@dataclass(frozen=True)
class Timer:
    """Times back-to-back calls, which on a GPU gives the larger of host time and device time.

    Attributes:
        device: The device to synchronize around each round.
        clock: Returns seconds.
        min_time: A faster call is repeated to fill a round of this many seconds.
        max_time: Rounds beyond `min_rounds` continue until they total this many seconds.
        min_rounds: The minimum number of rounds.
        slow_call_seconds: A slower call is timed once.
    """

    device: torch.device
    clock: Callable[[], float] = time.perf_counter
    min_time: float = 0.01
    max_time: float = 0.15
    min_rounds: int = 3
    slow_call_seconds: float = 1.0

    def measure_interleaved(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, Samples]:
        """Time `calls` in alternating rounds, so that drift in machine speed affects all alike."""
        samples, round_seconds = {}, {}
        for name, call in calls.items():
            seconds = self._time_round(call, 1)
            iterations = max(1, min(_MAX_ITERATIONS, int(self.min_time / seconds)))
            if seconds < self.slow_call_seconds:
                round_seconds[name] = seconds * iterations
                samples[name] = Samples(iterations, [] if iterations > 1 else [seconds])
            else:
                samples[name] = Samples(1, [seconds])
        round_count = int(self.max_time / max(sum(round_seconds.values()), 1e-9))
        round_count = max(self.min_rounds, min(_MAX_ROUNDS, round_count))
        for _ in range(round_count):
            for name in round_seconds:
                iterations, times = samples[name]
                if len(times) < round_count:
                    times.append(self._time_round(calls[name], iterations))
        return samples

    def measure_host_seconds(self, call: Callable[[], object]) -> float:
        """Return the median time until `call` returns, when it starts on an idle device."""
        samples = []
        for _ in range(5):
            self._synchronize()
            start = self.clock()
            call()
            samples.append(self.clock() - start)
        return median(samples)

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def _time_round(self, call: Callable[[], object], iterations: int) -> float:
        self._synchronize()
        start = self.clock()
        for _ in range(iterations):
            call()
        self._synchronize()
        return max(self.clock() - start, 1e-9) / iterations
