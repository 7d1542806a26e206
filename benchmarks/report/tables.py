"""Benchmark results as tables of text."""

import re
from dataclasses import dataclass, field
from statistics import geometric_mean

from benchmarks.cases import (
    ace,
    class_sharding,
    ctran,
    detection,
    losses,
    ml_decoder,
    photo_archive,
    transfg,
    whole_model,
    zero_shot,
)
from benchmarks.harness.case import MLKERNELS
from benchmarks.targets import TARGETS

_COMPARISONS = [
    (ml_decoder.INFERENCE, ml_decoder.TIMM),
    (ml_decoder.INFERENCE, ml_decoder.PLAIN),
    (ml_decoder.TRAINING, ml_decoder.TIMM),
    (ml_decoder.TRAINING, ml_decoder.PLAIN),
    (whole_model.WHOLE_STEP, ml_decoder.TIMM),
    (whole_model.WHOLE_STEP, whole_model.LINEAR_HEAD),
    (zero_shot.INFERENCE, "timm"),
    (zero_shot.TRAINING, "timm"),
    (losses.ASYMMETRIC, "timm"),
    (detection.DETECTOR_LOSS, detection.TRANSFORMERS),
    (detection.DETECTOR_LOSS_OTHER_SIZES, detection.TRANSFORMERS),
    (detection.DETECTOR_STEP, detection.TRANSFORMERS),
    (detection.YOLOS_INFERENCE, detection.TRANSFORMERS),
    (transfg.ROLLOUT, transfg.FULL_PRODUCT),
    (transfg.INFERENCE, transfg.PAPER),
    (transfg.TRAINING, transfg.PAPER),
    (ace.INFERENCE, ace.LOOP),
    (ace.TRAINING, ace.LOOP),
    (ctran.INFERENCE, ctran.ENCODER),
    (ctran.TRAINING, ctran.ENCODER),
    (photo_archive.TAGGING, photo_archive.PILLOW_SCRIPT),
    (photo_archive.START_UP, photo_archive.TIMM_SCRIPT),
    (class_sharding.WORK, class_sharding.DDP),
    (class_sharding.WORK, class_sharding.FSDP2),
]


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    plots: list[bytes] = field(default_factory=list)
    is_collapsed: bool = False

    def format_grid(self):
        """Return the header and the rows as a Markdown table."""
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join("| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows)

    def format_section(self):
        """Return the title, the note and the table as Markdown."""
        parts = [
            f"## {escape_markdown(self.title)}",
            escape_markdown(self.note),
            self.rows and self.format_grid(),
        ]
        return "\n\n".join(filter(None, parts))


def group_by(items, get_key):
    """Return a dict from each key to the list of its items, in order of first appearance."""
    groups = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def get_providers(cases):
    """Return the providers that any of `cases` has, in order of first appearance."""
    return list(dict.fromkeys([MLKERNELS, *(name for case in cases for name in case.measurements)]))


def build_target_table(results):
    """Each target of the results' device type, with its measured value and status."""
    rows = []
    for target in TARGETS["gpu" if results.is_gpu else "cpu"]:
        value, status = target.evaluate(results)
        bound = ("≤ " if target.is_maximum else "≥ ") + target.unit.format(target.threshold)
        measured = "" if value is None else target.unit.format(value)
        rows.append([target.work, target.scope, target.quantity, bound, measured, status])
    return Table("Targets", ["Work", "Cases", "Quantity", "Target", "Measured", "Status"], rows)


def build_speedup_table(results_by_device):
    """The range of speedups of each main comparison, with a column for each device type."""

    def format_range(results, work, baseline):
        cases = [case for case in results.cases if case.work == work]
        speedups = [speedup for case in cases if (speedup := case.get(baseline, "speedup"))]
        bounds = (min(speedups), max(speedups)) if speedups else ()
        return "–".join(dict.fromkeys(map(format_number, bounds))) + "×" * bool(bounds)

    rows = [
        [*pair, *(format_range(results, *pair) for results in results_by_device.values())]
        for pair in _COMPARISONS
    ]
    header = ["Work", "Baseline", *map(str.upper, results_by_device)]
    note = "The baseline's time divided by that of mlkernels, over each work's standard sizes."
    return Table("Speedups over baselines", header, [row for row in rows if any(row[2:])], note)


def find_slower_cases(results):
    """Return (speedup, case, baseline) wherever a baseline is faster, worst first."""
    slower = [
        (speedup, case, name)
        for case in results.cases
        for name in case.measurements
        if not name.startswith(MLKERNELS) and (speedup := case.get(name, "speedup")) and speedup < 1
    ]
    return sorted(slower, key=lambda row: row[0])


def build_slower_table(results):
    """The cases in which a baseline is faster."""
    rows = [
        [case.work, case.label, name, format_ratio(speedup)]
        for speedup, case, name in find_slower_cases(results)
    ]
    return Table("Where a baseline is faster", ["Work", "Case", "Baseline", "Speedup"], rows)


def build_speed_table(work, cases):
    """One row for each case and one column for each provider."""
    providers = get_providers(cases)
    rows = [[case.label, *(_format_cell(case, name) for name in providers)] for case in cases]
    if len(cases) > 1 and len(providers) > 1:
        speedups = ([s for c in cases if (s := c.get(name, "speedup"))] for name in providers)
        means = (format_ratio(geometric_mean(values)) if values else "" for values in speedups)
        rows.append(["Geometric mean", *means])
    return Table(work, ["Case", *providers], rows, is_collapsed=True)


def build_cost_table(costs):
    """The counted work and the roofline of each `Cost`."""
    header = ["Work", "Case", "Launches", "Bytes outside matmuls", "GFLOP", "Roofline (model)"]
    rows = [
        [
            cost.work,
            cost.label,
            str(cost.launch_count),
            format_bytes(cost.non_matmul_bytes),
            format_number(cost.flops / 1e9),
            format_seconds(cost.roofline_seconds),
        ]
        for cost in costs
    ]
    note = (
        "A model, not a measurement. Launches and bytes are counted on the Triton backend in "
        "bfloat16. The roofline of an H100 is the matmul FLOPs at 798 TFLOP/s plus the bytes "
        "outside matmuls at 3.0 TB/s."
    )
    return Table("Counted work and the H100 roofline", header, rows, note)


def build_profile_table(cases):
    """The slowest kernels of each profiled measurement."""
    rows = [
        [
            f"{case.work}: {case.label}",
            provider,
            str(sum(count for _, count, _ in measurement.kernels)),
            format_seconds(sum(time for _, _, time in measurement.kernels) / 1e6),
            "; ".join(
                f"{name[:40]} ×{n}: {time:g} µs" for name, n, time in measurement.kernels[:5]
            ),
        ]
        for case in cases
        for provider, measurement in case.measurements.items()
        if measurement.kernels
    ]
    return Table("Kernel profiles", ["Case", "Provider", "Launches", "Time", "Slowest"], rows)


def format_seconds(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds * scale)} {unit}"


def format_bytes(count):
    return (
        f"{format_number(count / 1e6)} MB" if count >= 1e5 else f"{format_number(count / 1e3)} kB"
    )


def format_number(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}"


def format_ratio(ratio):
    return f"{format_number(ratio)}×"


def escape_markdown(text):
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(text.split()))


def _format_cell(case, provider):
    measurement = case.measurements.get(provider)
    if measurement is None:
        return ""
    if measurement.error:
        return "failed"
    if measurement.skip_reason:
        return f"did not finish ({measurement.skip_reason})"
    details = [format_seconds(measurement.seconds)]
    if measurement.peak_bytes is not None:
        details.append(format_bytes(measurement.peak_bytes))
    for name, seconds in (("host", measurement.host_seconds), ("graph", measurement.graph_seconds)):
        if seconds:
            details.append(f"{name} {format_seconds(seconds)}")
    text = ", ".join(details)
    return f"{format_ratio(measurement.speedup)} ({text})" if measurement.speedup else text
