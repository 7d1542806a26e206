"""One module for each op. The shared suites in tests/ops/ run it on every backend.

naive(...)             The definition, written for float64 and sharing no code with the op.
make(random, **sizes)  The op's entry of `SAMPLE_BUILDERS`, which is attached below.
EDGE_CASES             Boundary sizes and options.
RANGES                 (min, max) of each size, for the property tests.
WORKLOADS              Realistic sizes that must compile without spills; the first is typical.
INT64_OFFSET_SIZES     Sizes at which a tensor exceeds 2**31 elements, or None.
BATCHED                Indices of the sample's `inputs` that have a batch dimension.
NOT_APPLICABLE         Optional: {name of a shared test: reason to skip it}.
"""

from importlib import import_module

from mlkernels.ops.samples import SAMPLE_BUILDERS

OP_INFOS = {name: import_module(f"{__name__}.{name}") for name in SAMPLE_BUILDERS}
for name, op_info in OP_INFOS.items():
    op_info.make = SAMPLE_BUILDERS[name]
