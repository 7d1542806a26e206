"""The report's plots."""

import math
from io import BytesIO
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.harness.case import MLKERNELS
from benchmarks.harness.results import INT8
from benchmarks.report.tables import get_providers, group_by
from benchmarks.report.tradeoff import find_pareto_front

_COLORS, _MARKERS = ("#0072b2", "#d55e00", "#00855f"), "o^<vsXpD*P"


def plot_sweep(work, axis, cases):
    """Return a PNG of time and peak memory against the size `axis`."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    cases = sorted(cases, key=lambda case: case.sweep[1])
    for name in get_providers(cases):
        measured = [case for case in cases if case.get(name, "seconds")]
        sizes = [case.sweep[1] for case in measured]
        style = {"marker": "o", "label": name, "linewidth": 2.5 if name == MLKERNELS else 1.2}
        time_axes.loglog(sizes, [case.get(name, "seconds") * 1e3 for case in measured], **style)
        memory_axes.loglog(
            sizes, [case.get(name, "peak_bytes") / 1e6 for case in measured], **style
        )
    time_axes.set(xlabel=axis, ylabel="milliseconds")
    memory_axes.set(xlabel=axis, ylabel="peak MB")
    time_axes.legend(fontsize="small")
    figure.suptitle(work)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return _encode_png(figure, 110)


def plot_tradeoff(results):
    """Return a PNG of accuracy against latency. `results` comes from `join_accuracy`."""
    figure, points = Figure(figsize=(9, 6.2), layout="constrained"), results.points
    axes, front = figure.subplots(), find_pareto_front(points)
    colors = dict(zip(group_by(points, lambda p: p.backbone), cycle(_COLORS)))
    markers = dict(zip(group_by(points, lambda p: p.head), cycle(_MARKERS)))
    for point in points:
        color = colors[point.backbone]
        style = {"color": color, "mfc": "white" if point.precision == INT8 else color}
        axes.plot(*_get_position(point), markers[point.head], ms=8, alpha=0.85, **style)
    line_style = {"color": "0.35", "lw": 1, "ls": "--", "drawstyle": "steps-post"}
    axes.plot(*zip(*map(_get_position, front), strict=True), zorder=1, **line_style)

    latencies, accuracies = zip(*map(_get_position, points), strict=True)
    label_gap = max(max(accuracies) - min(accuracies), 1) / 24
    label_y = -math.inf
    for point in front:  # Labels go to the upper left of the front, where there are no points.
        x, y = _get_position(point)
        label_y = max(y + label_gap / 2, label_y + label_gap)
        axes.annotate(
            point.head + ", int8" * (point.precision == INT8),
            (x, y),
            (x / 1.13, label_y),
            ha="right",
            va="center",
            fontsize=9,
            color=colors[point.backbone],
            arrowprops={"arrowstyle": "-", "color": "0.7", "lw": 0.6, "relpos": (1, 0.5)},
        )
    axes.set_xscale("log")
    axes.set_xlim(min(latencies) / 2.6, max(latencies) * 1.15)
    axes.set_ylim(top=label_y + label_gap)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    device = results.machine.get("gpu") or f"one thread of {results.machine.get('cpu')}"
    axes.set_xlabel(f"Latency of one image in ms, on {device}", parse_math=False)
    axes.set_ylabel(f"{results.metric} ({results.data.partition(';')[0]})", parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)

    handles = [Patch(color=color, label=name) for name, color in colors.items()]
    handles.append(Line2D([], [], label="Pareto front", **line_style))
    handles.append(
        Line2D([], [], color="0.35", marker="o", mfc="white", ls="", label="Hollow: int8")
    )
    handles += [Line2D([], [], color="0.35", marker=m, ls="", label=n) for n, m in markers.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, fontsize=9, frameon=False)
    return _encode_png(figure, 150)


def _get_position(point):
    return 1e3 * point.latency_seconds, point.accuracy


def _encode_png(figure, dpi):
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
