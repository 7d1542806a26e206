"""docs/speed.md, rendered from the results in benchmarks/results/."""

from pathlib import Path

import jinja2

from benchmarks.cases import host_time, transfg, whole_model
from benchmarks.harness.results import RESULTS_DIRECTORY, Results
from benchmarks.report import tables, tradeoff
from benchmarks.report.write import format_machine
from devtools.workloads import WORKLOADS

PAGE_PATH = Path(__file__).parents[2] / "docs" / "speed.md"
PLOT_PATH = PAGE_PATH.parent / "images" / "tradeoff.png"
DEVICE_TYPES = ("cpu", "gpu")
_MAX_SLOWER_ROWS, _MAX_SLOWER_SPEEDUP = 4, 0.9


def load_results():
    """Return the committed `Results`, by device type."""
    paths = {name: RESULTS_DIRECTORY / f"{name}.json" for name in DEVICE_TYPES}
    return {name: Results.load(path) for name, path in paths.items() if path.exists()}


def render_page(results_by_device):
    """Return the page's Markdown for a dict from device type to `Results`."""
    source = Path(__file__).with_name("speed.md.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True)
    joined = tradeoff.join_accuracy(results_by_device.get("cpu", Results({})))
    return template.render(
        results=results_by_device,
        workloads=WORKLOADS,
        recommendations=joined.points and tradeoff.build_recommendation_table(joined),
        speedups=tables.build_speedup_table(results_by_device),
        slower=_build_slower_table(results_by_device),
        format_machine=lambda results: tables.escape_markdown(format_machine(results)),
        build_target_table=_build_target_table,
    )


def _build_slower_table(results_by_device):
    rows = []
    for device_type, results in results_by_device.items():
        slower = [
            [
                device_type.upper(),
                f"{case.work}: {case.label}",
                baseline,
                tables.format_ratio(speedup),
            ]
            for speedup, case, baseline in tables.find_slower_cases(results)
            # A linear head and a plain ViT do less work, and host time has targets of its own.
            if speedup < _MAX_SLOWER_SPEEDUP
            and baseline not in (whole_model.LINEAR_HEAD, transfg.PLAIN_VIT)
            and case.work != host_time.HOST_TIME
        ]
        rows += slower[:_MAX_SLOWER_ROWS]
    return tables.Table("", ["Device", "Case", "Baseline", "Speedup"], rows)


def _build_target_table(results):
    """The report's table, without repetitions of the work."""
    table, previous_work = tables.build_target_table(results), None
    for row in table.rows:
        row[0], previous_work = "" if row[0] == previous_work else row[0], row[0]
    return table
