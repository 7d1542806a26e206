"""Write the static costs of the Triton kernels at the standard sizes. No kernel runs.

`loop_instructions` counts the machine instructions of the longest innermost loop, or of the whole
kernel if it has no loop. `loads` and `stores` count the PTX's global accesses by their bytes for
each thread: "16x6 4x1" is six accesses of 16 bytes and one of 4.
"""

import csv
import re
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from devtools.compiler import DEVICE_PROPERTIES, compile_only, run_cuobjdump
from devtools.op_infos import OP_INFOS
from devtools.sample_inputs import make_tensor_factory
from devtools.workloads import WORKLOADS
from mlkernels import ops

REPORT_PATH = Path(__file__).parents[1] / "benchmarks/results/kernel_costs.csv"
MAX_WARPS_PER_SM = {"sm_80": 64, "sm_90": 64, "sm_120": 48}
DECODER_WORKLOADS = ("imagenet", "coco", "openimages", "tagger")

_REGISTERS_PER_SCHEDULER, _SCHEDULERS_PER_SM, _REGISTER_GRANULARITY = 16384, 4, 8
_RESERVED_SHARED_BYTES = 1024  # For each program.
_MAX_PROGRAMS_PER_SM = 32
_ACCESS_PATTERN = re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_ASYNC_COPY_PATTERN = re.compile(r"\bcp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, *(\w+)")


def run_on_meta(op, sample):
    """Run the forward and backward passes of `op` on a sample of meta tensors."""
    out = sample.with_requires_grad()(op)
    if out.requires_grad:
        out.backward(torch.empty_like(out))


def run_op(name, sizes):
    random = make_tensor_factory(torch.bfloat16, "meta")
    run_on_meta(getattr(ops, name), OP_INFOS[name].make(random, **sizes))


def run_decoder_step(name):
    """Run a training step of ML-Decoder on meta tensors, at batch 64 in bfloat16."""
    factory = {"device": "meta", "dtype": torch.bfloat16}
    features = WORKLOADS[name].build_features(64, **factory).requires_grad_()
    WORKLOADS[name].build_head(**factory)(features).sum().backward()


def format_workload(op_name, sizes):
    return " ".join([op_name, *(f"{key}={value}" for key, value in sizes.items())])


def count_accesses(launch):
    """Return the number of global loads and stores by their width in bytes."""
    ptx = launch.compiled.asm["ptx"]
    counts = {"ld": Counter(int(size, 0) for size in _ASYNC_COPY_PATTERN.findall(ptx))}
    counts["st"] = Counter()
    for kind, vector_size, bits in _ACCESS_PATTERN.findall(ptx):
        counts[kind][int(vector_size or 1) * int(bits) // 8] += 1
    return {"loads": counts["ld"], "stores": counts["st"]}


def count_loop_instructions(launch):
    """Loops that wait at a barrier have a few instructions, and do not count as inner loops."""
    sass = run_cuobjdump(launch.compiled, "-sass")
    code = [(int(a, 16), text) for a, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code]
    loops = [(int(match[1], 16) // 16, address // 16) for match, address in jumps if match]
    loops = [(start, end) for start, end in loops if end - start > 8]
    inner_loops = [a for a in loops if not any(a[0] <= b[0] and b[1] < a[1] for b in loops)]
    return max((end - start + 1 for start, end in inner_loops), default=len(code))


def compute_programs_per_sm(launch, arch):
    """Return the number of programs that the registers, shared memory and warp slots admit."""
    warp_count = launch.compiled.metadata.num_warps
    warp_registers = 32 * -(-launch.registers // _REGISTER_GRANULARITY) * _REGISTER_GRANULARITY
    warps_in_registers = _REGISTERS_PER_SCHEDULER // warp_registers * _SCHEDULERS_PER_SM
    sm_shared_bytes = DEVICE_PROPERTIES[arch].max_shared_memory_bytes + _RESERVED_SHARED_BYTES
    return min(
        min(warps_in_registers, MAX_WARPS_PER_SM[arch]) // warp_count,
        sm_shared_bytes // (launch.shared_bytes + _RESERVED_SHARED_BYTES),
        _MAX_PROGRAMS_PER_SM,
    )


def describe_launch(launch, arch):
    accesses = {
        kind: " ".join(f"{size}x{counts[size]}" for size in sorted(counts, reverse=True))
        for kind, counts in count_accesses(launch).items()
    }
    return {
        "kernel": launch.kernel,
        "programs": launch.grid[0],
        "warps": launch.compiled.metadata.num_warps,
        "registers": launch.registers,
        "spill_bytes": launch.spill_bytes,
        "shared_bytes": launch.shared_bytes,
        "programs_per_sm": compute_programs_per_sm(launch, arch),
        "loop_instructions": count_loop_instructions(launch),
        **accesses,
    }


def assert_vectorized_as_reported(workload, arch, launches):
    """Assert that no kernel moves a much smaller fraction of its bytes 16 at a time than before."""

    def get_vectorized_fraction(counts):
        return 16 * counts[16] / max(1, sum(size * count for size, count in counts.items()))

    with REPORT_PATH.open(encoding="utf-8", newline="") as file:
        rows = [r for r in csv.DictReader(file) if (r["workload"], r["arch"]) == (workload, arch)]
    assert [row["kernel"] for row in rows] == [launch.kernel for launch in launches], (
        f"{REPORT_PATH.name} is out of date for {workload}; run `make kernel-costs`"
    )
    for row, launch in zip(rows, launches, strict=True):
        for kind, actual in count_accesses(launch).items():
            expected = Counter(dict(map(int, pair.split("x")) for pair in row[kind].split()))
            assert get_vectorized_fraction(actual) >= 0.9 * get_vectorized_fraction(expected), (
                f"{launch.kernel} has the {kind} {dict(actual)}, expected {dict(expected)}"
            )


def main():
    calls = {f"ML-Decoder {name}": partial(run_decoder_step, name) for name in DECODER_WORKLOADS}
    for name, info in OP_INFOS.items():
        calls |= {format_workload(name, s): partial(run_op, name, s) for s in info.WORKLOADS}
    rows = []
    for arch in MAX_WARPS_PER_SM:
        for workload, call in calls.items():
            with compile_only(arch) as launches:
                call()
            rows += [
                {"arch": arch, "workload": workload, **describe_launch(launch, arch)}
                for launch in launches
            ]
    with REPORT_PATH.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(f"Wrote {len(rows)} launches to {REPORT_PATH}")


if __name__ == "__main__":
    main()
