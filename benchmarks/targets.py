"""The speed targets, and their evaluation on benchmark results."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.cases import (
    ace,
    class_sharding,
    ctran,
    detection,
    get_cases,
    host_time,
    losses,
    photo_archive,
    transfg,
)
from benchmarks.cases import ml_decoder as decoder
from benchmarks.harness.case import MLKERNELS
from devtools.workloads import WORKLOADS


@dataclass(frozen=True)
class Target:
    """A bound on a quantity, aggregated over some cases of one work.

    Attributes:
        work: The cases' work.
        scope: The cases, in words.
        quantity: The quantity, in words.
        threshold: Its bound.
        get_value: Takes the `Results`, the work and a label, and returns the quantity or None.
        labels: The cases' labels; by default all of the work's.
        aggregate: Reduces the cases' values.
        is_maximum: Whether `threshold` is an upper bound.
        unit: A format string for a value.
    """

    work: str
    scope: str
    quantity: str
    threshold: float
    get_value: Callable
    labels: tuple[str, ...] = ()
    aggregate: Callable = geometric_mean
    is_maximum: bool = False
    unit: str = "{:.3g}×"

    def get_labels(self, suite):
        cases = (case for case in get_cases(suite) if case.work == self.work and not case.is_long)
        return self.labels or tuple(case.label for case in cases)

    def evaluate(self, results):
        """Return the aggregated value (None if unmeasured) and the status, in words."""
        labels = self.get_labels("gpu" if results.is_gpu else "cpu")
        values = [self.get_value(results, self.work, label) for label in labels]
        values = [value for value in values if value is not None]
        if not values:
            return None, "unmeasured"
        value = self.aggregate(values)
        is_met = value <= self.threshold if self.is_maximum else value >= self.threshold
        coverage = f" on {len(values)} of {len(labels)} cases" if len(values) < len(labels) else ""
        return value, ("met" if is_met else "missed") + coverage


def _read(provider, attribute, transform=float):
    def get_value(results, work, label):
        case = results.find(work, label)
        value = case and case.get(provider, attribute)
        return None if value is None else transform(value)

    return get_value


def _read_cost(attribute):
    def get_value(results, work, label):
        costs = (cost for cost in results.costs if (cost.work, cost.label) == (work, label))
        return next((getattr(cost, attribute) for cost in costs), None)

    return get_value


def _build_ratio_getter(get_numerator, get_denominator):
    def get_value(*arguments):
        numerator, denominator = get_numerator(*arguments), get_denominator(*arguments)
        return None if numerator is None or not denominator else numerator / denominator

    return get_value


def _build_speedup_target(work, scope, baseline, threshold, labels=None, in_graph=False, **options):
    """`labels` is by default `scope` alone."""
    quantity = f"over {baseline}" + (", in graphs" if in_graph else "")
    get_value = _read(baseline, "graph_speedup" if in_graph else "speedup")
    labels = (scope,) if labels is None else labels
    return Target(work, scope, quantity, threshold, get_value, labels, **options)


def _build_maximum_target(work, label, quantity, threshold, get_value, unit="{:.3g}×"):
    return Target(work, label, quantity, threshold, get_value, (label,), max, True, unit)


def _build_time_ratio_target(work, label, baseline, threshold):
    get_value = _read(baseline, "speedup", lambda speedup: 1 / speedup)
    return _build_maximum_target(work, label, f"time / {baseline}", threshold, get_value)


def _get_decoder_labels(*batch_sizes):
    return tuple(decoder.get_label(name, size) for size in batch_sizes for name in WORKLOADS)


def _get_common_targets(checkpointing_batch_size):
    work, label = (
        decoder.CHECKPOINTING,
        decoder.get_label("full decoding", checkpointing_batch_size),
    )
    memory = _build_ratio_getter(
        _read(MLKERNELS, "peak_bytes"), _read(decoder.NO_CHECKPOINTING, "peak_bytes")
    )
    yield _build_maximum_target(work, label, "relative peak memory", 0.25, memory)
    yield _build_time_ratio_target(work, label, decoder.NO_CHECKPOINTING, 1.35)
    yield _build_time_ratio_target(host_time.HOST_TIME, host_time.INFERENCE, decoder.PLAIN, 0.5)
    yield _build_time_ratio_target(host_time.HOST_TIME, host_time.TRAINING, decoder.PLAIN, 0.75)
    yield _build_time_ratio_target(host_time.HOST_TIME, host_time.GROUP_LINEAR, decoder.PLAIN, 2.5)


def _get_cpu_targets():
    yield from _get_common_targets(2)
    label, launches = decoder.get_label("openimages", 64), _read_cost("launch_count")
    yield _build_maximum_target(decoder.INFERENCE, label, "counted launches", 9, launches, "{:g}")
    yield _build_maximum_target(decoder.TRAINING, label, "counted launches", 40, launches, "{:g}")
    megabytes = _build_ratio_getter(_read_cost("non_matmul_bytes"), lambda *_: 1e6)
    yield _build_maximum_target(
        decoder.TRAINING, label, "counted bytes outside matmuls", 780, megabytes, "{:.0f} MB"
    )
    yield _build_speedup_target(decoder.TRAINING, decoder.get_label("coco", 16), decoder.TIMM, 1.2)
    yield _build_speedup_target(
        decoder.TRAINING, decoder.get_label("openimages", 16), decoder.TIMM, 2.5
    )
    yield _build_speedup_target(losses.ASYMMETRIC, losses.TYPICAL_LABEL, "timm", 8)
    for label, threshold in zip(transfg.ROLLOUT_LABELS, (15, 30), strict=True):
        yield _build_speedup_target(transfg.ROLLOUT, label, transfg.FULL_PRODUCT, threshold)
    for label in detection.DETECTOR_LABELS:
        yield _build_speedup_target(detection.DETECTOR_LOSS, label, detection.TRANSFORMERS, 20)
    for photos, thresholds in (("12-megapixel", (1.7, 2.5)), ("500-pixel", (1, 1.5))):
        for precision, threshold in zip(("float32", "int8"), thresholds, strict=True):
            label, baseline = f"ViT-S, {photos} JPEG, {precision}", photo_archive.PILLOW_SCRIPT
            yield _build_speedup_target(photo_archive.TAGGING, label, baseline, threshold)
    for baseline in (class_sharding.DDP, class_sharding.FSDP2):
        yield _build_speedup_target(class_sharding.WORK, "200,000 classes", baseline, 4, ())


def _get_gpu_targets():
    work, labels = decoder.INFERENCE, _get_decoder_labels(64, 1)
    yield _build_speedup_target(work, "mean", decoder.TIMM, 8, labels)
    yield _build_speedup_target(work, "mean", decoder.TIMM_COMPILED, 2, labels)
    for baseline, in_graph in (
        (decoder.PLAIN, False),
        (decoder.PLAIN, True),
        (decoder.PLAIN_COMPILED, True),
    ):
        yield _build_speedup_target(work, "worst", baseline, 1, labels, in_graph, aggregate=min)
    work, labels = decoder.TRAINING, _get_decoder_labels(64)
    yield _build_speedup_target(work, "mean", decoder.TIMM, 10, labels)
    yield _build_speedup_target(work, "mean", decoder.TIMM_COMPILED, 2, labels)
    yield _build_speedup_target(work, "mean", decoder.PLAIN_COMPILED, 1.2, labels)
    fraction = _build_ratio_getter(_read_cost("roofline_seconds"), _read(MLKERNELS, "seconds"))
    for work in (decoder.INFERENCE, decoder.TRAINING):
        scope, labels = "batch 256", _get_decoder_labels(256)
        yield Target(work, scope, "fraction of the roofline", 0.6, fraction, labels, unit="{:.0%}")
    yield from _get_common_targets(64)
    yield _build_speedup_target(losses.ASYMMETRIC, losses.TYPICAL_LABEL, "timm", 5)
    yield _build_speedup_target(
        transfg.ROLLOUT, transfg.ROLLOUT_LABELS[0], transfg.FULL_PRODUCT, 20
    )
    yield _build_speedup_target(transfg.INFERENCE, transfg.PAPER_LABEL, transfg.PAPER, 4)
    yield _build_speedup_target(transfg.INFERENCE, transfg.PAPER_LABEL, transfg.PLAIN_VIT, 0.85)
    yield _build_speedup_target(ace.INFERENCE, ace.TYPICAL_LABEL, ace.LOOP, 4)
    yield _build_speedup_target(ace.LOSS, ace.TYPICAL_LABEL, ace.LOOP, 4)
    work, synchronizes = detection.DETECTOR_LOSS, _read(MLKERNELS, "synchronizes")
    for label in detection.DETECTOR_LABELS:
        yield _build_speedup_target(work, label, detection.TRANSFORMERS, 20)
    yield Target(work, "all", "cases that synchronize", 0, synchronizes, (), sum, True, "{:g}")
    milliseconds = _read(MLKERNELS, "seconds", lambda seconds: 1e3 * seconds)
    yield _build_maximum_target(
        detection.SOLVER, detection.SOLVER_LABEL, "time", 0.6, milliseconds, "{:.2f} ms"
    )
    yield _build_speedup_target(detection.YOLOS_INFERENCE, "mean", detection.TRANSFORMERS, 1.1, ())
    yield _build_speedup_target(ctran.INFERENCE, ctran.TYPICAL_LABEL, ctran.ENCODER, 1.2)


# The GPU targets are for an H100 in bfloat16.
TARGETS = {"cpu": list(_get_cpu_targets()), "gpu": list(_get_gpu_targets())}
