"""Options and fixtures of `pytest benchmarks/`, and the report at its end."""

import shlex
from pathlib import Path

import pytest
import torch

from benchmarks.harness.recording import create_timer
from benchmarks.harness.results import Results

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    add = parser.getgroup("mlkernels").addoption
    add("--long", action="store_true", help="also run every public call, size and int8 model")
    add("--data", type=Path, help="labeled images, on which the tradeoff's accuracy is measured")
    add("--compiled", action="store_true", help="also run every baseline under torch.compile")
    add("--smoke", action="store_true", help="run tiny sizes, to test the cases themselves")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--report-dir", type=Path, default="reports", help="receives the HTML, Markdown and JSON")
    add("--append", action="store_true", help="update the report there instead of replacing it")


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash.get(RESULTS, None)
    if results is not None:
        from benchmarks.report.write import format_summary, write_report

        path = write_report(results, config.getoption("--report-dir"))
        terminalreporter.section("mlkernels")
        terminalreporter.write_line(f"{format_summary(results)}\n\nThe report is {path}")


@pytest.fixture
def timer(benchmark, pytestconfig):
    """A `Timer` with the options of pytest-benchmark."""
    options = {"slow_call_seconds": 0} if pytestconfig.getoption("--smoke") else {}
    return create_timer(benchmark, pytestconfig.getoption("--device"), **options)


@pytest.fixture
def results(pytestconfig):
    """The session's results, which are saved after each test."""
    path = pytestconfig.getoption("--report-dir") / "report.json"
    if RESULTS not in pytestconfig.stash:
        command = shlex.join(["pytest", *map(str, pytestconfig.invocation_params.args)])
        append_to = path if pytestconfig.getoption("--append") else None
        pytestconfig.stash[RESULTS] = Results.start(
            pytestconfig.getoption("--device"), command, append_to
        )
    yield pytestconfig.stash[RESULTS]
    pytestconfig.stash[RESULTS].save(path)
