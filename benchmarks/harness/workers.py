"""Worker processes that build and compile cases in parallel, and measure them on request."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass, replace

import torch

from benchmarks.harness.case import MLKERNELS, Case, is_compiled
from benchmarks.harness.runner import BenchmarkRunner, format_error, profile_kernels
from mlkernels.backends.device import is_out_of_memory


@dataclass(frozen=True)
class Task:
    """A case's eager providers, or one of its slow providers beside mlkernels."""

    case: Case
    slow_provider: str | None = None

    @property
    def compile_seconds(self):
        return self.case.slow_providers.get(self.slow_provider, 0)

    def is_selected(self, provider):
        if self.slow_provider:
            return provider in (MLKERNELS, self.slow_provider)
        return not (is_compiled(provider) or provider in self.case.slow_providers)


class WorkerError(Exception):
    """A worker raised an exception, exited or did not reply in time."""


class Worker:
    """The parent's handle of a process that runs the methods of a `TaskServer`."""

    def __init__(self, *server_arguments):
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_handle_requests, args=(child_connection, *server_arguments)
        )
        self.process.start()
        child_connection.close()
        self.is_alive = True

    def request(self, timeout, method, *args):
        """Return the result of `TaskServer.<method>(*args)`, or raise `WorkerError`."""
        try:
            self.connection.send((method, args))
            if not self.connection.poll(max(timeout, 0)):
                raise TimeoutError(f"no reply in {timeout:.0f} s")
            result, error, is_healthy = self.connection.recv()
        except (EOFError, OSError) as failure:
            result, error, is_healthy = None, f"the worker stopped: {failure!r}", False
        if not is_healthy:
            self.stop()
        if error:
            raise WorkerError(error)
        return result

    def stop(self):
        self.is_alive = False
        self.process.kill()


class _CompileTimeout(BaseException):
    """Not an `Exception`, so that no handler in the compiler catches it."""


class TaskServer:
    """Holds the prepared tasks of one worker."""

    def __init__(self, tasks, setup, timer):
        self.tasks, self.setup, self.timer, self.runners = tasks, setup, timer, {}
        torch._dynamo.config.recompile_limit = 256  # Cases share their modules' code objects.
        signal.signal(signal.SIGALRM, _raise_compile_timeout)

    def prepare(self, index, deadline):
        """Build and compile a task. Return whether that finished before `deadline`."""
        try:
            signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 0.01))
            self._get_runner(index)
        except _CompileTimeout:
            return False
        except Exception as error:
            if is_out_of_memory(error):
                return False
            raise
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return True

    def measure(self, index):
        """Return a task's `CaseResult`, after preparing the task if necessary."""
        return self._get_runner(index).measure(self.timer)

    def start_profiler(self):
        """Initialize the profiler. It slows every later launch, so timing must be complete."""
        profile_kernels(lambda: torch.zeros(1, device=self.setup.device))

    def profile(self, index, providers):
        """Return the kernel profiles of a measured task."""
        return self.runners[index].profile(providers)

    def release_memory(self):
        """Release cached GPU memory. Return whether the CUDA context is still usable."""
        if self.setup.device.type != "cuda":
            return True
        try:
            torch.rand(1, device=self.setup.device).item()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True

    def _get_runner(self, index):
        if index not in self.runners:
            task = self.tasks[index]
            runner = BenchmarkRunner(task.case, replace(self.setup, is_selected=task.is_selected))
            runner.prepare()
            self.runners[index] = runner
        return self.runners[index]


def _handle_requests(connection, build_server, *args):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    server = build_server(*args)
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return
        try:
            result, error = getattr(server, method)(*args), None
        except Exception:
            result, error = None, format_error()
        connection.send((result, error, server.release_memory()))


def _raise_compile_timeout(*_):
    raise _CompileTimeout
