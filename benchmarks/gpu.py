"""Run the GPU benchmarks: workers compile in parallel, and then time one at a time.

    python -m benchmarks.gpu --output FILE [--filter REGEX]

The output file is rewritten after each case, and the most important cases run first.
"""

import argparse
import os
import re
import shlex
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.cases import get_cases
from benchmarks.costs import count_costs
from benchmarks.harness.case import MLKERNELS, Setup
from benchmarks.harness.results import CaseResult, Measurement, Results
from benchmarks.harness.runner import format_error
from benchmarks.harness.workers import Task, TaskServer, Worker, WorkerError
from benchmarks.report.write import format_summary
from mlkernels.backends.device import is_out_of_memory
from mlkernels.utils.timing import Timer

_GRACE_SECONDS = 10  # After the compile deadline, a worker that has not replied is stopped.
_REQUEST_TIMEOUT_SECONDS = 60
_MIN_SECONDS_FOR_EARLY_START = 60


def parse_arguments(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.split("\n")[0])
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="FILE", help="the JSON file to write")
    add("--filter", type=re.compile, default="", metavar="REGEX", help="matches 'work: label'")
    add("--compile-timeout", type=float, default=110, metavar="S", help="default: %(default)s")
    add("--timeout", type=float, default=225, metavar="S", help="in total; default: %(default)s")
    add("--workers", type=int, default=max(1, min(15, len(os.sched_getaffinity(0)) - 1)))
    add("--append", action="store_true", help="update FILE instead of replacing it")
    add("--smoke", action="store_true", help="tiny sizes and no Inductor; it needs no GPU")
    arguments = parser.parse_args(argv)
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("torch sees no GPU; run `pytest benchmarks/` for the CPU benchmarks")
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1, got {arguments.workers}")
    if not get_tasks(arguments):
        parser.error(f"--filter {arguments.filter.pattern!r} matches no case")
    return arguments


def get_tasks(arguments):
    """Return the selected tasks, most important first."""
    return [
        Task(case, provider)
        for case in get_cases("smoke" if arguments.smoke else "gpu")
        if arguments.filter.search(case.name) and not case.is_long
        for provider in (None, *case.slow_providers)
    ]


def get_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build_server(arguments):
    """Return the `TaskServer` of one worker."""
    device = get_device()
    if arguments.smoke:
        setup = Setup(device, torch.bfloat16, compile_backend="eager")
        return TaskServer(get_tasks(arguments), setup, Timer(device, slow_call_seconds=0))
    return TaskServer(get_tasks(arguments), Setup.for_device(device), Timer(device))


class Scheduler:
    """Runs the three phases (compile, time, profile), and saves each result."""

    def __init__(self, arguments, results):
        self.arguments, self.results, self.tasks = arguments, results, get_tasks(arguments)
        self.start_time = time.time()
        worker_count = min(arguments.workers, len(self.tasks))
        self.workers = [Worker(build_server, arguments) for _ in range(worker_count)]
        self.owners, self.compile_errors = {}, {}  # By task index.
        self.out_of_memory_indices = []

    def run(self):
        pool = ThreadPoolExecutor(len(self.workers))
        try:
            self._compile(pool)
            self._measure()
            if self.results.is_gpu:
                self._profile(pool)
            self._retry_out_of_memory()
        finally:
            self._stop_workers()
            pool.shutdown()

    def _compile(self, pool):
        deadline = self.start_time + self.arguments.compile_timeout

        def get_order(index):  # The longest compilations, the eager tasks, and then the rest.
            seconds = self.tasks[index].compile_seconds
            return -seconds if seconds >= _MIN_SECONDS_FOR_EARLY_START else int(seconds > 0)

        def prepare_tasks(worker):
            while worker.is_alive and time.time() < deadline:
                try:
                    index = queue.popleft()
                except IndexError:
                    return
                timeout = deadline + _GRACE_SECONDS - time.time()
                try:
                    if worker.request(timeout, "prepare", index, deadline):
                        self.owners[index] = worker
                except WorkerError as error:
                    if time.time() < deadline and not is_out_of_memory(error):
                        self.compile_errors[index] = str(error)

        queue = deque(sorted(range(len(self.tasks)), key=get_order))
        futures = [pool.submit(prepare_tasks, worker) for worker in self.workers]
        try:
            self.results.costs = [] if self.arguments.smoke else count_costs()
        except Exception:  # The timings are valid without the counts.
            self.results.add(
                CaseResult("Counted work", "", {"": Measurement(error=format_error())})
            )
        for future in futures:
            future.result()
        self._log(f"prepared {len(self.owners)} of {len(self.tasks)} tasks")

    def _measure(self):
        # Tasks that must still be built come last, so that they cannot use up the others' time.
        for index in sorted(range(len(self.tasks)), key=lambda index: index not in self.owners):
            self._store_result(self.tasks[index], self._measure_task(index))
        self._log("timing is complete")

    def _retry_out_of_memory(self):
        """Give each such task a new worker, after the others have released their tensors."""
        for index in self.out_of_memory_indices.copy():
            if self._get_timeout() <= 0:
                return
            self._stop_workers()
            self.owners[index] = self._get_live_worker()
            self._store_result(self.tasks[index], self._measure_task(index))

    def _store_result(self, task, result):
        if task.slow_provider:
            if task.slow_provider not in result.measurements:  # It is not available here.
                return
            result.measurements = {task.slow_provider: result.measurements[task.slow_provider]}
        self.results.add(result)
        self.results.save(self.arguments.output)

    def _measure_task(self, index):
        task, worker = self.tasks[index], self.owners.pop(index, None)
        if index in self.compile_errors:
            failure = Measurement(error=self.compile_errors[index])
        elif self._get_timeout() <= 0:
            failure = Measurement(skip_reason="--timeout elapsed")
        elif task.slow_provider and not (worker and worker.is_alive):
            failure = Measurement(skip_reason="not compiled before --compile-timeout")
        else:
            worker = worker if worker and worker.is_alive else self._get_live_worker()
            try:
                result = worker.request(self._get_timeout(), "measure", index)
            except WorkerError as error:
                failure = Measurement(error=str(error))
                if is_out_of_memory(error):
                    self.out_of_memory_indices.append(index)
                if self._get_timeout() <= 0:
                    failure = Measurement(skip_reason="--timeout elapsed")
            else:
                self.owners[index] = worker
                return result
        provider = task.slow_provider or MLKERNELS
        return CaseResult(task.case.work, task.case.label, {provider: failure}, task.case.sweep)

    def _profile(self, pool):
        def request(worker, *args):
            if worker.is_alive and self._get_timeout() > 0:
                with suppress(WorkerError):  # The timings are valid without a profile.
                    return worker.request(self._get_timeout(), *args)
            return None

        list(pool.map(lambda worker: request(worker, "start_profiler"), self.workers))
        for index, worker in sorted(self.owners.items()):
            task = self.tasks[index]
            if task.slow_provider not in (None, "plain PyTorch compiled"):
                continue
            profiles = request(worker, "profile", index, [task.slow_provider or MLKERNELS]) or {}
            for provider, kernels in profiles.items():
                result = self.results.find(task.case.work, task.case.label)
                result.measurements[provider].kernels = kernels
                self.results.save(self.arguments.output)
        self._log("profiling is complete")

    def _stop_workers(self):
        for worker in self.workers:
            worker.stop()

    def _get_live_worker(self):
        if not any(worker.is_alive for worker in self.workers):
            self.workers.append(Worker(build_server, self.arguments))
        return next(worker for worker in self.workers if worker.is_alive)

    def _get_timeout(self):
        return min(_REQUEST_TIMEOUT_SECONDS, self.start_time + self.arguments.timeout - time.time())

    def _log(self, message):
        print(f"[{time.time() - self.start_time:.0f} s] {message}", flush=True)


def main(argv):
    """Run the benchmarks. Return 1 if a case failed or its outputs differ, and otherwise 0."""
    arguments = parse_arguments(argv)
    command = shlex.join(["python", "-m", "benchmarks.gpu", *argv])
    command = command.replace(str(arguments.output), arguments.output.name)
    results = Results.start(get_device(), command, arguments.output if arguments.append else None)
    results.save(arguments.output)  # Fail now if the file cannot be written.
    with suppress(KeyboardInterrupt):
        Scheduler(arguments, results).run()
    print(*results.get_errors(), format_summary(results), sep="\n\n")
    return int(bool(results.get_errors()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
