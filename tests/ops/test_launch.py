"""The plan cache: a cached launch equals the one that Triton's JIT makes."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch
import triton

from devtools.stub_driver import use_stub_driver
from mlkernels import ops
from mlkernels.backends import tuning
from mlkernels.ops._common import launch
from mlkernels.ops._common.steps import TorchCall
from mlkernels.ops._group_linear import triton_impl as group_linear
from mlkernels.utils import torch_private

_METADATA_AND_HOOKS = slice(6, 9)


def record_launch(calls, args):
    """Return the launcher's arguments for `args`, with tensors as their addresses."""
    launch.run_planner(group_linear.forward, list(args))
    arguments = [arg.data_ptr() if torch.is_tensor(arg) else arg for arg in calls.pop()]
    del arguments[_METADATA_AND_HOOKS]
    return arguments


def build_arguments(batch_size=3, dtype=torch.float32, offset=0, has_bias=True, group_size=4):
    h = torch.empty(offset + batch_size * 32, dtype=dtype)[offset:].view(batch_size, 2, 16)
    bias = h.new_empty(8) if has_bias else None
    return h, h.new_empty(8, 16), bias, group_size, h.new_empty(batch_size, 8)


@pytest.mark.compiles
def test_cached_launch_equals_the_jit_launch_after_any_change(monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    calls, launches = [], []
    changes = [
        {},
        {},  # Other addresses alone.
        {"batch_size": 5},
        {"offset": 1},
        {"has_bias": False},
        {"group_size": 5},
        {"dtype": torch.float16},
    ]
    with use_stub_driver(lambda *args: calls.append(args)):
        for precision, change in [*(("highest", change) for change in changes), ("high", {})]:
            torch.set_float32_matmul_precision(precision)
            args = build_arguments(**change)
            first, cached = record_launch(calls, args), record_launch(calls, args)
            with monkeypatch.context() as empty_cache:
                empty_cache.setattr(launch, "_plans", {})
                assert first == cached == record_launch(calls, args)
            launches.append((args, cached))
    assert len({repr(arguments) for _, arguments in launches}) == len(launches)


@pytest.mark.compiles
def test_cached_launch_skips_the_jit(monkeypatch):
    calls, args = [], build_arguments()
    with use_stub_driver(lambda *args: calls.append(args)):
        expected = record_launch(calls, args)
        monkeypatch.setattr(group_linear.kernels.group_linear_fwd_kernel, "run", None)
        assert record_launch(calls, args) == expected


@pytest.mark.compiles
def test_concurrent_first_calls_launch_a_loaded_kernel(monkeypatch):
    functions, loaded, args = [], set(), build_arguments()
    kernel, barrier = group_linear.kernels.group_linear_fwd_kernel, threading.Barrier(2)
    do_compile = kernel._do_compile

    def compile_concurrently(*args):
        with suppress(threading.BrokenBarrierError):  # The other thread waits for the lock.
            barrier.wait(timeout=0.5)
        return do_compile(*args)

    def load_binary(*_):
        loaded.add(handle := object())
        return handle, handle, 0, 0, 1024

    monkeypatch.setattr(kernel, "_do_compile", compile_concurrently)
    with use_stub_driver(lambda *args: functions.append(args[4])), ThreadPoolExecutor(2) as pool:
        utils = triton.runtime.driver.active.utils
        utils.load_binary, utils.unload_module = load_binary, loaded.discard
        list(pool.map(lambda _: launch.run_planner(group_linear.forward, list(args)), range(4)))
        gc.collect()
    assert len(functions) == 4
    assert set(functions) == loaded
    assert len(loaded) == 1


@pytest.mark.compiles
@pytest.mark.parametrize("hook_name", ["launch_enter_hook", "launch_exit_hook"])
def test_jit_launches_while_a_hook_is_registered(hook_name, monkeypatch):
    calls, args = [], build_arguments()

    def is_jit_launch():
        launch.run_planner(group_linear.forward, list(args))
        (call,) = calls
        calls.clear()
        return any(arg is getattr(triton.knobs.runtime, hook_name) for arg in call)

    with use_stub_driver(lambda *args: calls.append(args)):
        assert [is_jit_launch(), is_jit_launch()] == [True, False]
        with monkeypatch.context() as hooked:
            hooked.setattr(getattr(triton.knobs.runtime, hook_name), "calls", [print])
            assert is_jit_launch()
        assert not is_jit_launch()
        monkeypatch.setattr(triton.knobs.runtime, hook_name, print)
        assert is_jit_launch()


@pytest.mark.compiles
def test_untested_triton_version_uses_the_jit(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    calls, args = [], build_arguments()
    with use_stub_driver(lambda *args: calls.append(args)):
        for _ in range(2):
            launch.run_planner(group_linear.forward, list(args))
    assert [call[9] is args[0] for call in calls] == [True, True]


def test_assertion_runs_on_the_cpu_where_mps_has_no_kernel(monkeypatch):
    monkeypatch.setattr(torch_private, "_HAS_MPS_ASSERT", False)
    condition = mock.Mock(is_mps=True, cpu=lambda: torch.tensor(False))
    with pytest.raises(RuntimeError, match="labels out of range"):
        torch_private.assert_async(condition, "labels out of range")


@pytest.fixture
def is_replanned(monkeypatch):
    """Return a function that runs a planner with no launches, and tells whether it was planned."""
    monkeypatch.setattr(launch, "_plans", {})
    calls = []

    def planner(*args):
        calls.append(args)
        yield from ()

    def is_planned(*args):
        call_count = len(calls)
        launch.run_planner(planner, list(args))
        return len(calls) > call_count

    return is_planned


def test_signature_distinguishes_strides_scalar_types_and_tuning(is_replanned):
    x = torch.empty(4, 4)
    assert all(is_replanned(*args) for args in [(x, 1), (x, 1.0), (x, True), (x.t(), 1), (x, [1])])
    assert not is_replanned(torch.empty(4, 4), 1)
    with tuning.force_candidates(1):
        assert is_replanned(x, 1)


def test_cache_is_bounded(is_replanned, monkeypatch):
    monkeypatch.setattr(launch, "MAX_CACHED_PLANS", 4)
    assert all(is_replanned(torch.empty(size)) for size in range(1, 20))
    assert 0 < len(launch._plans) <= 4


def test_cache_holds_no_tensor(backend):
    h = torch.randn(2, 2, 8, device="cuda" if torch.cuda.is_available() else "cpu")
    reference = weakref.ref(h)
    ops.group_linear(h, h.new_ones(4, 8))
    del h
    gc.collect()
    assert reference() is None


def test_tensor_on_another_device_raises_despite_a_cached_plan(is_replanned):
    x = torch.empty(4)
    assert is_replanned(x, x)
    with pytest.raises(ValueError, match=r"one device, got \['cpu', 'meta'\]"):
        is_replanned(x.to("meta"), x)


def test_plan_releases_each_tensor_after_its_last_use():
    references, live_counts = [], []

    def negate(x):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(x))
        return -x

    def planner(x):
        for _ in range(3):
            source, x = x, x.new_workspace(*x.shape)
            yield TorchCall(x, negate, source)
        return x.unbind()[1], None

    row, omitted_result = launch.run_planner(planner, [torch.arange(6.0).view(2, 3).clone()])
    assert (row.tolist(), omitted_result) == ([-3, -4, -5], None)
    assert live_counts == [0, 0, 0]


@pytest.mark.compiles
def test_cached_launch_adds_the_offset_of_a_view():
    def planner(h, *args):
        yield from group_linear.forward(h.unbind()[1], *args)

    calls, (h, *args) = [], build_arguments()
    stacked = torch.stack([h, h])
    with use_stub_driver(lambda *args: calls.append(args)):
        for _ in range(2):
            launch.run_planner(planner, [stacked, *args])
    assert calls[0][9].data_ptr() == calls[1][9] == stacked[1].data_ptr()
