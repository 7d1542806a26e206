"""The full report of one set of results."""

from base64 import b64encode
from pathlib import Path

import jinja2

from benchmarks.report import tables, tradeoff

METHOD = (
    "Each cell has the median time and the peak memory of a call, beyond its weights and their "
    "gradients; on a GPU, also its host time and its time as a CUDA graph. The cell of a baseline "
    "starts with the speedup of mlkernels over it. Outputs were compared first, and the runs were "
    "interleaved in one process."
)


def write_report(results, output_directory):
    """Write report.html, report.md and report.json, and return the path of the first."""
    results.save(output_directory / "report.json")
    joined = tradeoff.join_accuracy(results)
    opening = _build_opening(joined) if joined.points else None
    sections = [table for table in _build_tables(results, joined) if table.rows or not table.header]
    machine = f"{format_machine(results)}. Command: {results.command}"
    parts = ["# mlkernels benchmarks", tables.escape_markdown(machine)]
    parts += [table.format_section() for table in filter(None, [opening, *sections])]
    (output_directory / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True)
    html = template.render(machine=machine, opening=opening, sections=sections, encode=b64encode)
    (output_directory / "report.html").write_text(html, encoding="utf-8")
    return output_directory / "report.html"


def format_summary(results):
    """Return the cases in which a baseline is faster and the targets, for the terminal."""
    sections = tables.build_slower_table(results), tables.build_target_table(results)
    return "\n\n".join(table.format_section() for table in sections if table.rows)


def format_machine(results):
    """Return the hardware and versions as one line."""
    formats = {"gpu": "{1}", "cpu": "{1}", "threads": "{1} threads"}
    if results.machine.get("threads") == "1":
        formats["threads"] = "1 thread"
    return ", ".join(
        formats.get(item[0], "{} {}").format(*item) for item in results.machine.items()
    )


def _build_opening(joined):
    from benchmarks.report.plots import plot_tradeoff

    table = tradeoff.build_recommendation_table(joined)
    table.title, table.plots = "Which head and backbone should I use?", [plot_tradeoff(joined)]
    table.note = (
        f"Accuracy is from one seed ({joined.data}), so a difference under a point means little. "
        "The option --data DIRECTORY measures it on your images. Latency is measured on this "
        "machine, from one decoded image to its probabilities. mlkernels train gives the blend, "
        "mlkernels create needs no labels, and mlkernels export --quantize gives int8."
    )
    return table


def _build_tables(results, joined):
    from benchmarks.report.plots import plot_sweep  # Importing matplotlib takes a second.

    yield tradeoff.build_point_table(joined)
    yield from tradeoff.build_stored_tables(results)
    yield tradeoff.build_digits_table(results)
    yield tables.build_speedup_table({"gpu" if results.is_gpu else "cpu": results})
    yield tables.build_slower_table(results)
    if results.cases:
        yield tables.Table("Every case", [], [], METHOD)
    for work, cases in tables.group_by(results.cases, lambda case: case.work).items():
        table = tables.build_speed_table(work, cases)
        sweeps = tables.group_by((case for case in cases if case.sweep), lambda case: case.sweep[0])
        table.plots += [plot_sweep(work, *sweep) for sweep in sweeps.items() if len(sweep[1]) > 1]
        yield table
    yield tables.build_target_table(results)
    yield tables.build_cost_table(results.costs)
    yield tables.build_profile_table(results.cases)
