"""Regenerate docs/speed.md and its plot, and write the full report of each committed result."""

import argparse
from pathlib import Path

from benchmarks.harness.results import RESULTS_DIRECTORY, Results
from benchmarks.report import speed_page
from benchmarks.report.plots import plot_tradeoff
from benchmarks.report.tradeoff import join_accuracy
from benchmarks.report.write import write_report


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="new results, which replace those of their device type")
    add("--report-dir", type=Path, default="reports", help="receives cpu/ and gpu/")
    arguments = parser.parse_args()
    for results in [Results.load(path) for path in arguments.files]:
        results.save(RESULTS_DIRECTORY / ("gpu.json" if results.is_gpu else "cpu.json"))
    results_by_device = speed_page.load_results()
    speed_page.PAGE_PATH.write_text(speed_page.render_page(results_by_device), encoding="utf-8")
    print(f"Wrote {speed_page.PAGE_PATH}")
    if (joined := join_accuracy(results_by_device["cpu"])).points:
        speed_page.PLOT_PATH.write_bytes(plot_tradeoff(joined))
        print(f"Wrote {speed_page.PLOT_PATH}")
    for device_type, results in results_by_device.items():
        print(f"Wrote {write_report(results, arguments.report_dir / device_type)}")


if __name__ == "__main__":
    main()
