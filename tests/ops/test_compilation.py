"""The ops' Triton launches, cross-compiled for eight architectures. No kernel runs."""

import re

import pytest
import torch

from devtools.compiler import DEVICE_PROPERTIES, CompiledLaunch, compile_only, intercept_launches
from devtools.kernel_costs import (
    MAX_WARPS_PER_SM,
    assert_vectorized_as_reported,
    format_workload,
    run_on_meta,
)
from devtools.op_infos import OP_INFOS
from devtools.sample_inputs import make_tensor_factory
from mlkernels import ops
from mlkernels.backends import tuning

pytestmark = pytest.mark.compiles

# Every kernel of these ops must contain a matmul, unless its name matches the pattern.
MATMUL_OPS = {"attention_rollout", "expert_aggregate", "group_linear", "query_attention"}
NO_MATMUL_PATTERN = re.compile("diagonal|sum_partials")
FASTEST_INSTRUCTION = {"sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


def compile_launches(op, sample, arch, allow_spills=False):
    """Compile forward and backward, assert the resource limits, and return the launches."""
    with compile_only(arch) as launches:
        run_on_meta(op, sample)
    assert launches
    for launch in launches:
        assert launch.shared_bytes <= DEVICE_PROPERTIES[arch].max_shared_memory_bytes, launch
        assert allow_spills or launch.spill_bytes == 0, launch
        assert max(launch.grid[1:], default=0) <= 65535, launch
    return launches


def assert_tensor_core_usage(op_name, launches, expected, instruction=None):
    """Assert whether the matmul kernels use tensor cores, and optionally which instruction."""
    for launch in launches:
        if op_name in MATMUL_OPS and not NO_MATMUL_PATTERN.search(launch.kernel):
            assert launch.has_dot, f"{launch.kernel} has no tl.dot"
        if launch.has_dot:
            assert bool(launch.tensor_core_ops) == expected, launch
            assert not (expected and instruction) or instruction in launch.tensor_core_ops, launch


@pytest.mark.parametrize("has_dot", [False, True])
def test_matmul_kernel_without_tensor_cores_fails_the_check(has_dot):
    launch = CompiledLaunch("group_linear_fwd_kernel", (1,), 0, 32, 0, frozenset(), has_dot)
    with pytest.raises(AssertionError, match="group_linear_fwd_kernel"):
        assert_tensor_core_usage("group_linear", [launch], expected=True)


@pytest.mark.parametrize("arch", DEVICE_PROPERTIES)
def test_half_precision_uses_the_fastest_tensor_cores(op_name, op_info, op, arch):
    dtype = torch.float16 if arch in ("sm_75", "sm_89") else torch.bfloat16
    for index, sizes in enumerate(op_info.WORKLOADS):
        launches = compile_launches(
            op, op_info.make(make_tensor_factory(dtype, "meta"), **sizes), arch
        )
        instruction = FASTEST_INSTRUCTION.get(arch, "mma.sync") if index == 0 else None
        assert_tensor_core_usage(op_name, launches, arch != "sm_75", instruction)
        if arch in MAX_WARPS_PER_SM:
            assert_vectorized_as_reported(format_workload(op_name, sizes), arch, launches)


def test_misaligned_input_fails_the_vectorization_check():
    sizes = OP_INFOS["relu_dropout"].WORKLOADS[0]
    sample = OP_INFOS["relu_dropout"].make(make_tensor_factory(torch.bfloat16, "meta"), **sizes)
    launches = compile_launches(ops.relu_dropout, sample.map(lambda x: x[:, 1:].clone()), "sm_90")
    with pytest.raises(AssertionError, match="relu_dropout_fwd_kernel has the loads"):
        assert_vectorized_as_reported(format_workload("relu_dropout", sizes), "sm_90", launches)


def test_every_tuning_candidate_compiles(op_name, op_info, op):
    """Each candidate compiles once, at the first workload that has it."""
    compiled = set()
    for sizes in op_info.WORKLOADS:
        sample = op_info.make(make_tensor_factory(torch.bfloat16, "meta"), **sizes)
        with intercept_launches("sm_90", lambda *_: None), tuning.record_lookups() as lookups:
            run_on_meta(op, sample)
        for problem, candidates in lookups.kernels.items():
            for index, candidate in enumerate(candidates):
                if (problem.name, candidate) not in compiled:
                    compiled.add((problem.name, candidate))
                    with tuning.force_candidates({problem: index}):
                        launches = compile_launches(op, sample, "sm_90", allow_spills=True)
                    assert_tensor_core_usage(op_name, launches, expected=True)
    if not compiled:
        pytest.skip("the op has no tuning candidates")


@pytest.fixture
def precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield request.param
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("arch", "precision"), [("sm_86", "highest"), ("sm_90", "high")], indirect=["precision"]
)
def test_float32_uses_tf32_only_if_torch_allows_it(op_name, op_info, op, arch, precision):
    sample = op_info.make(make_tensor_factory(torch.float32, "meta"), **op_info.WORKLOADS[0])
    assert_tensor_core_usage(op_name, compile_launches(op, sample, arch), precision == "high")


def test_smallest_sizes_compile(op_info, op):
    """The compiler, unlike the interpreter, makes an integer argument equal to 1 a constant."""
    sizes = {name: minimum for name, (minimum, _) in op_info.RANGES.items()}
    sample = op_info.make(make_tensor_factory(torch.bfloat16, "meta"), **sizes)
    compile_launches(op, sample, "sm_90")
