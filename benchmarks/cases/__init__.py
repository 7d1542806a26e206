"""The benchmark cases. Each module has `get_cases(suite)`, for the suites "cpu", "gpu", "smoke"."""

from benchmarks.cases import (
    ace,
    class_sharding,
    ctran,
    detection,
    host_time,
    losses,
    ml_decoder,
    ops,
    other_calls,
    photo_archive,
    transfg,
    whole_model,
    zero_shot,
)

_MODULES = (
    ml_decoder,
    host_time,
    losses,
    detection,
    transfg,
    ace,
    ctran,
    whole_model,
    zero_shot,
    photo_archive,
    class_sharding,
    ops,
    other_calls,
)


def get_cases(suite):
    """Return the cases of `suite`, most important first."""
    return [case for module in _MODULES for case in module.get_cases(suite)]
