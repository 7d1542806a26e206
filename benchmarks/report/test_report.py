"""The report's arithmetic, and the verdicts of the targets."""

from dataclasses import replace

import pytest
import torch

from benchmarks.cases import get_cases, ml_decoder
from benchmarks.harness.case import Benchmark, Case, Setup
from benchmarks.harness.recording import create_timer, record_samples
from benchmarks.harness.results import (
    NO_LABELS,
    STORED_ACCURACY_PATH,
    CaseResult,
    Cost,
    Measurement,
    Point,
    Results,
)
from benchmarks.harness.runner import BenchmarkRunner
from benchmarks.report import speed_page, tables, tradeoff, write
from benchmarks.targets import TARGETS
from mlkernels.utils.timing import Samples, Timer

CPU = torch.device("cpu")


def make_result(label, speedup, work="work", baseline="timm", **options):
    measurements = {
        "mlkernels": Measurement(1e-3, peak_bytes=10**6),
        baseline: Measurement(speedup * 1e-3, speedup, peak_bytes=0, **options),
    }
    return CaseResult(work, label, measurements)


def test_means_slower_cases_and_appending(tmp_path):
    first = Results.start(CPU, "command")
    first.add(make_result("a", 9.0))
    first.add(CaseResult("work", "c", {"timm": Measurement(skip_reason="slow")}))
    write.write_report(first, tmp_path)
    second = Results.start(CPU, "command", append_to=tmp_path / "report.json")
    second.add(make_result("a", 8.0))
    second.add(make_result("b", 0.5))
    write.write_report(second, tmp_path)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "| a | 1 ms, 1 MB | 8× (8 ms, 0 kB) |" in text
    assert "| Geometric mean |  | 2× |" in text
    assert "did not finish (slow)" in text
    assert "| work | b | timm | 0.5× |" in text


def test_appending_to_another_machine_raises(tmp_path):
    Results({"cpu": "other"}).save(tmp_path / "report.json")
    with pytest.raises(ValueError, match=r"is from .*other"):
        Results.start(CPU, "command", append_to=tmp_path / "report.json")


def test_names_stay_text(tmp_path):
    results = Results({}, "<script>", [make_result("<script>|", 2.0)])
    assert "<script>" not in write.write_report(results, tmp_path).read_text(encoding="utf-8")
    assert "| \\<script\\>\\| |" in (tmp_path / "report.md").read_text(encoding="utf-8")


def test_target_status():
    def get_row(quantity):
        rows = tables.build_target_table(results).rows
        return next(row[4:] for row in rows if (row[0], row[2]) == (work, quantity))

    work, results = ml_decoder.TRAINING, Results({"gpu": "H100"})
    assert get_row("over timm") == ["", "unmeasured"]
    results.add(make_result("coco, batch 64", 4.0, work))
    assert get_row("over timm") == ["4×", "missed on 1 of 6 cases"]
    results.add(make_result("tagger, batch 64", 100.0, work))
    results.add(make_result("extreme, batch 64", 900.0, work, error="output differs"))
    assert get_row("over timm") == ["20×", "met on 2 of 6 cases"]
    results.add(make_result("coco, batch 256", 1.0, work))
    results.costs.append(Cost(work, "coco, batch 256", 1, 1, 1, 0.5e-3))
    assert get_row("fraction of the roofline") == ["50%", "missed on 1 of 6 cases"]


@pytest.mark.parametrize("suite", TARGETS)
def test_every_target_has_its_cases(suite):
    cases = get_cases(suite)
    names = {(case.work, case.label) for case in cases}
    assert len(names) == len(cases)
    for target in TARGETS[suite]:
        labels = target.get_labels(suite)
        assert labels
        if "counted" not in target.quantity:
            assert {(target.work, label) for label in labels} <= names


@pytest.mark.parametrize(
    ("baseline", "error"),
    [
        (lambda: torch.ones(3), None),
        (lambda: torch.ones(3) * 1.01, "output differs"),
        (lambda: torch.ones(3) * torch.nan, "output differs"),
        (lambda: torch.ones(1), "output shapes"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_wrong_baseline_has_no_speedup(baseline, error):
    benchmark = Benchmark({"mlkernels": lambda: torch.ones(3), "timm": baseline})
    runner = BenchmarkRunner(Case("work", "label", lambda _: benchmark), Setup.for_device(CPU))
    runner.prepare()
    result = runner.measure(Timer(CPU, slow_call_seconds=0))
    assert (result.get("timm", "speedup") is None) == bool(error)
    assert (error or "None") in str(result.measurements["timm"].error)


def test_timer_interleaves_and_takes_medians():
    now, order = [0.0], []

    def make_call(name, durations):
        def call():
            order.append(name)
            now[0] += durations.pop(0)

        return call

    calls = {"a": make_call("a", [0.9, 0.1, 0.2]), "b": make_call("b", [0.4] * 3)}
    calls["slow"] = make_call("slow", [5.0])
    samples = Timer(CPU, lambda: now[0]).measure_interleaved(calls)
    times = {name: value.median for name, value in samples.items()}
    assert times == pytest.approx({"a": 0.2, "b": 0.4, "slow": 5.0})
    assert order == ["a", "b", "slow", "a", "b", "a", "b"]


def test_speed_page_is_generated_from_the_committed_results():
    page = speed_page.PAGE_PATH.read_text(encoding="utf-8")
    assert page == speed_page.render_page(speed_page.load_results()), (
        "run python -m benchmarks.report"
    )


def test_speed_page_has_ranges_hardware_and_slower_cases():
    work = ml_decoder.INFERENCE
    cases = [make_result("a", 0.5, work), make_result("b", 4.0, work)]
    page = speed_page.render_page({"gpu": Results({"gpu": "H100"}, "the command", cases)})
    assert f"| {work} | timm | 0.5–4× |" in page
    assert f"| GPU | {work}: a | timm | 0.5× |" in page
    assert "H100" in page
    assert "`the command`" in page


def make_point(backbone, head, accuracy, milliseconds):
    return Point(backbone, head, "float32", accuracy, latency_seconds=milliseconds / 1e3)


def test_pareto_front_and_recommendations(tmp_path):
    points = [
        make_point("small", "a", 80.0, 10),
        make_point("small", "b", 83.0, 12),
        make_point("small", "dominated", 82.0, 13),
        make_point("small", "tied", 83.0, 14),
        make_point("large", "a", 94.5, 100),
        make_point("large", "b", 95.0, 110),
        make_point("large", NO_LABELS, 93.0, 120),
    ]
    assert tradeoff.find_pareto_front(points) == [points[index] for index in (0, 1, 4, 5)]
    results = Results({}, points=points, data="<b>$x_$; 3 images", metric="mAP")
    assert [row[:2] for row in tradeoff.build_recommendation_table(results).rows] == [
        ["Best accuracy", "large, b"],
        ["Within one point of it", "large, a"],
        ["Faster, on small", "small, b"],
        ["No labeled images", f"large, {NO_LABELS}"],
    ]
    html = write.write_report(results, tmp_path).read_text(encoding="utf-8")
    assert html.index("Which head") < html.index("Every model") < html.index("Targets")
    assert "<b>" not in html
    assert "stored" not in html


def test_stored_accuracy_is_joined_with_this_runs_latency():
    stored = Results.load(STORED_ACCURACY_PATH).points[0]
    timed = [Point(*stored.key, latency_seconds=7.0), Point("new", "a", "int8", latency_seconds=1)]
    joined = tradeoff.join_accuracy(Results({}, points=timed))
    assert joined.points == [replace(stored, latency_seconds=7.0)]
    assert joined.data.startswith("stored")


def test_pytest_benchmark_receives_each_provider(request):
    benchmark = request.getfixturevalue("benchmark")
    create_timer(benchmark, CPU)
    entries = []
    benchmark._add_stats = entries.append  # Keeps these out of the session's results.
    record_samples(benchmark, "case", "a", Samples(10, [1.0, 3.0, 2.0]), {})
    record_samples(benchmark, "case", "b", Samples(1, [5.0]), {"speedup": 2.5})
    first, second = (entry.as_dict() for entry in entries)
    assert (first["fullname"], first["stats"]["median"]) == ("case, a", 2.0)
    assert (first["stats"]["rounds"], first["stats"]["iterations"]) == (3, 10)
    assert (second["fullname"], second["extra_info"]) == ("case, b", {"speedup": 2.5})
