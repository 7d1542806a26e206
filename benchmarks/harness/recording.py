"""Interleaved timings as pytest-benchmark's results. Its private API is used here alone.

Its fixture times one function to completion, so it cannot interleave. Here it supplies the timer
and its limits, and receives each provider's rounds as a benchmark of its own, which
`--benchmark-json`, `--benchmark-save` and `--benchmark-compare` treat like any other.
"""

from copy import copy

from mlkernels.utils.timing import Timer


def create_timer(benchmark, device, **options):
    """Return a `Timer` with the `--benchmark-*` options of the fixture `benchmark`."""
    benchmark._mode = "interleaved"  # Marks the fixture as used.
    limits = benchmark._min_time, benchmark._max_time, benchmark._min_rounds
    return Timer(device, benchmark._timer, *limits, **options)


def record_samples(benchmark, group, provider, samples, extra_info):
    """Add the `Samples` of `provider` to the session, in the table `group`."""
    entry = copy(benchmark)
    entry.name, entry.fullname, entry.group = provider, f"{group}, {provider}", group
    entry.param, entry.params, entry.extra_info = provider, {"provider": provider}, extra_info
    metadata = entry._make_stats(samples.iterations)
    for seconds in samples.seconds:
        metadata.update(seconds * samples.iterations)
