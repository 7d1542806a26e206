"""Parallel compilation of every candidate into the disk caches, before anything is timed."""

from concurrent.futures import FIRST_COMPLETED, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import torch
from tqdm.auto import tqdm

from mlkernels.backends import tuning, use_backend
from mlkernels.cli._workers import create_worker_pool
from mlkernels.cli.tune.search import Problem, Tuner
from mlkernels.cli.tune.workloads import Workload

type Job = tuple[Workload, torch.dtype]


def precompile(tuner: Tuner, jobs: list[Job], worker_count: int) -> None:
    """Run each candidate of each job once, in `worker_count` processes.

    Errors are ignored here, because the tuner reproduces and reports them.
    """
    pool = create_worker_pool(tuner.device, worker_count)
    try:
        with (
            tqdm(desc="Compiling", total=len(jobs) + 1, leave=False) as bar,
            suppress(BrokenProcessPool),
        ):
            pending = {pool.submit(_build_extension, tuner, jobs)}
            # The first candidate's run tells how many candidates the job has.
            first_runs = {pool.submit(_compile_candidate, tuner, job, 0): job for job in jobs}
            pending.update(first_runs)
            while pending:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                for future in done:
                    if future in first_runs and not future.exception():
                        for index in range(1, future.result()):
                            pending.add(
                                pool.submit(_compile_candidate, tuner, first_runs[future], index)
                            )
                            bar.total += 1
                    bar.update()
    finally:
        pool.shutdown(cancel_futures=True)


def _build_extension(tuner: Tuner, jobs: list[Job]) -> int:
    """Query the CUDA C++ backend, which builds it, and return the number of jobs that use it."""
    return sum(tuner.is_candidate(workload.op, "cuda", dtype) for workload, dtype in jobs)


def _compile_candidate(tuner: Tuner, job: Job, index: int) -> int:
    """Run the job with candidate `index` in every kernel, and return the number of candidates."""
    workload, dtype = job
    if not tuner.is_candidate(workload.op, "triton", dtype):
        return 0
    with tuning.force_candidates(index), tuning.record_lookups() as lookups, use_backend("triton"):
        problem = Problem(workload, tuner.device, dtype)
        problem.compute_results("triton")
        problem.run_step()
    del problem
    torch.cuda.empty_cache()  # The other workers share the GPU.
    return max(map(len, lookups.kernels.values()), default=1)
