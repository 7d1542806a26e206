import json
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlkernels.recipes import Classifier, InputError, Preprocessing, Task
from mlkernels.recipes.inference.torch_predictor import TorchPredictor
from tests.recipes.samples import write_image


@pytest.fixture
def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    preprocessing = Preprocessing((8, 6), [0.1, 0.2, 0.3], [0.4, 0.5, 0.6])
    return Classifier(model, Task(list("abcd"), [1] * 4, True), preprocessing)


@pytest.fixture
def paths(tmp_path):
    return [write_image(tmp_path / f"{i}.png", (20 * i, 100, 255 - 20 * i)) for i in range(11)]


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 1), (1, 4), (2, 32), (3, 2), (20, 32)])
def test_results_keep_their_order_around_unreadable_files(classifier, paths, workers, batch_size):
    unreadable, reported = [paths[0], *paths[4:8]], []
    for path in unreadable:
        path.write_bytes(path.read_bytes()[:60])
    predictions = list(
        classifier.tag(
            paths, workers=workers, batch_size=batch_size, on_error=lambda p, _: reported.append(p)
        )
    )
    readable = [path for path in paths if path not in unreadable]
    expected = classifier.model(torch.stack([*map(classifier.pixels, readable)])).sigmoid()
    assert ([p.path for p in predictions], reported) == (readable, unreadable)
    assert_close(torch.from_numpy(np.stack([p.probabilities for p in predictions])), expected)


def test_workers_share_the_threads_and_the_caller_keeps_its_count(classifier, paths, monkeypatch):
    counts, compute = set(), TorchPredictor.compute_probabilities

    def record_thread_count(self, images):
        counts.add(torch.get_num_threads())
        return compute(self, images)

    monkeypatch.setattr(TorchPredictor, "compute_probabilities", record_thread_count)
    original_count = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        assert {torch.get_num_threads() for _ in classifier.tag(paths, workers=2)} == {4}
        assert counts == {2}
        classifier.predict(paths[0])
        assert counts == {2, 4}
    finally:
        torch.set_num_threads(original_count)


def test_hooked_model_runs_in_the_calling_thread(classifier, paths):
    threads = set()
    classifier.model[0].register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    list(classifier.tag(paths, workers=2))
    assert threads == {threading.current_thread()}


def test_scores_are_built_on_access(classifier, paths):
    (prediction,) = classifier.tag(paths[:1], threshold=0)
    assert sorted(prediction.labels) == list("abcd")
    assert "scores" not in vars(prediction)
    _, labels, scores = prediction
    assert labels == sorted(json.loads(json.dumps(scores)), key=scores.get, reverse=True)


def test_no_images_give_no_rows(classifier):
    assert classifier.predict([]).shape == (0, 4)


@pytest.mark.parametrize("options", [{"workers": 0}, {"batch_size": 1.5}, {"threshold": 2}])
def test_invalid_option_raises_before_iteration(classifier, options):
    with pytest.raises(InputError, match=next(iter(options))):
        classifier.tag([], **options)


@pytest.mark.gpu
def test_gpu_prediction_uses_autocast_and_agrees_with_the_cpu(classifier, paths):
    expected, dtypes = classifier.predict(paths), set()
    classifier.model.cuda()[0].register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    assert_close(classifier.predict(paths, batch_size=4), expected, rtol=0, atol=0.01)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    assert dtypes == {torch.bfloat16 if has_bfloat16 else torch.float32}
