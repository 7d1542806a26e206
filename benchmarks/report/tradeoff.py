"""Accuracy against latency: the Pareto front, the recommendations and their tables."""

from dataclasses import replace

from benchmarks.accuracy import results as accuracy_results
from benchmarks.accuracy.page import format_cell
from benchmarks.harness.results import NO_LABELS, STORED_ACCURACY_PATH, Results
from benchmarks.report.tables import Table, format_bytes, format_seconds

_NEGLIGIBLE_POINTS = 1.0


def join_accuracy(results):
    """Return `results` with only complete points, and with the stored accuracy if it has none."""
    if not results.data:
        stored = Results.load(STORED_ACCURACY_PATH)
        timed = {point.key: point for point in results.points}
        points = [
            replace(p, latency_seconds=t.latency_seconds, file_bytes=t.file_bytes)
            for p in stored.points
            if (t := timed.get(p.key))
        ]
        results = replace(
            results, points=points, data=f"stored, {stored.data}", metric=stored.metric
        )
    points = [p for p in results.points if p.accuracy is not None and p.latency_seconds]
    return replace(results, points=points)


def find_pareto_front(points):
    """Return the points that are more accurate than every faster one, fastest first."""
    front = []
    for point in sorted(points, key=lambda point: (point.latency_seconds, -point.accuracy)):
        if not front or point.accuracy > front[-1].accuracy:
            front.append(point)
    return front


def build_recommendation_table(results):
    """The model to use for each priority. `results` comes from `join_accuracy`."""
    front = find_pareto_front(results.points)

    def find_fastest(points):
        """The fastest of `points` whose accuracy is within one point of their best."""
        best = max(point.accuracy for point in points)
        return next(p for p in find_pareto_front(points) if p.accuracy >= best - _NEGLIGIBLE_POINTS)

    choices = {"Best accuracy": front[-1]}
    if (close := find_fastest(front)) != front[-1]:
        choices["Within one point of it"] = close
    for backbone in dict.fromkeys(point.backbone for point in reversed(front)):
        if backbone not in (front[-1].backbone, close.backbone):
            points = [point for point in front if point.backbone == backbone]
            choices[f"Faster, on {backbone}"] = find_fastest(points)
    if unlabeled := [point for point in results.points if point.head == NO_LABELS]:
        choices["No labeled images"] = find_fastest(unlabeled)
    rows = [
        [goal, point.name, f"{point.accuracy:.1f}", format_seconds(point.latency_seconds)]
        for goal, point in choices.items()
    ]
    return Table("", ["Goal", "Model", results.metric, "Latency"], rows)


def build_point_table(results):
    """Every point, fastest first. `results` comes from `join_accuracy`."""
    front = find_pareto_front(results.points)
    rows = [
        [
            *point.key,
            f"{point.accuracy:.1f}",
            format_seconds(point.latency_seconds),
            format_seconds(point.training_seconds) if point.training_seconds else "",
            format_bytes(point.training_bytes) if point.training_bytes else "",
            format_bytes(point.file_bytes) if point.file_bytes else "",
            "yes" if point in front else "",
        ]
        for point in sorted(results.points, key=lambda point: point.latency_seconds)
    ]
    header = ["Backbone", "Head", "Precision", results.metric, "Latency", "Training time"]
    note = (
        "Training time and memory are those of the head on cached features, recorded with the "
        "accuracy; the time is CPU time. A number after ML-Decoder is its embed_dim. The blend "
        "includes its learning-rate search, and int8 models run in onnxruntime. For --backbone: "
        + "; ".join(f"{label} is {name}" for label, name in accuracy_results.BACKBONES.items())
        + "."
    )
    return Table("Every model", [*header, "Training memory", "File", "Pareto front"], rows, note)


def build_digits_table(results):
    """Each head's accuracy and training time on the embedded digits."""
    rows = [
        [head, provider, f"{accuracy:.1f}", format_seconds(seconds)]
        for head, provider, accuracy, seconds in results.digits
    ]
    note = (
        "Trained in this run on the embedded digits, from the same weights and batches, without "
        "dropout. These images cannot rank backbones."
    )
    header = ["Head", "Implementation", "mAP", "Training time"]
    return Table("Fused and baseline heads reach the same accuracy", header, rows, note)


def build_stored_tables(results):
    """Yield the stored accuracy tables of ACE and TransFG, with the latencies of `results`."""
    for name, latencies in results.table_latencies.items():
        table = accuracy_results.load_table(accuracy_results.RESULTS_DIRECTORY / f"{name}.json")
        rows = [
            [*map(format_cell, row), format_seconds(latencies[row[0]])]
            for row in table.rows
            if row[0] in latencies
        ]
        note = f"Stored accuracy, with this machine's latency. {table.setup} {table.conclusion}"
        yield Table(table.title, [*table.columns, "Latency"], rows, note.replace("`", ""))
