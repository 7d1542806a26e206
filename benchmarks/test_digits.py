"""Trains fused heads and their baselines on the embedded digits, to the same accuracy."""

import pytest
import torch
import torch.nn.functional as F
from timm.loss import AsymmetricLossMultiLabel
from torch import nn

from benchmarks.cases.ctran import PAPER
from benchmarks.harness.case import MLKERNELS
from benchmarks.harness.recording import record_samples
from devtools.baselines.ctran import PaperCTran
from devtools.baselines.ml_decoder import build_timm_decoder
from mlkernels import AsymmetricLoss, CTranHead, FusedMLDecoder
from mlkernels.recipes import cache_features, demo, fit, load_data, predict, score
from mlkernels.utils.timing import Samples

MAX_DIFFERENCE, MIN_ACCURACY = 1.0, 80.0  # In points of mAP.


class UnknownLabels(nn.Module):
    """Calls a C-Tran `head` with every label unknown."""

    def __init__(self, head, num_classes):
        super().__init__()
        self.head, self.num_classes = head, num_classes

    def forward(self, x):
        return self.head(x, torch.full((len(x), self.num_classes), -1, device=x.device))


def build_decoders(in_features, num_classes):
    """Return (head, criterion) by provider."""
    baseline = build_timm_decoder(in_features, num_classes, num_classes, 64)
    for module in baseline.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    fused = FusedMLDecoder.from_state_dict(baseline.state_dict(), dropout=0.0)
    return {MLKERNELS: (fused, AsymmetricLoss()), "timm": (baseline, AsymmetricLossMultiLabel())}


def build_ctran_heads(in_features, num_classes):
    """Return (head, criterion) by provider."""
    baseline = PaperCTran(in_features, num_classes, num_layers=1, dropout=0.0)
    heads = {MLKERNELS: CTranHead.from_state_dict(baseline.state_dict(), dropout=0.0)}
    heads[PAPER] = baseline
    criterion = F.binary_cross_entropy_with_logits
    return {name: (UnknownLabels(head, num_classes), criterion) for name, head in heads.items()}


BUILDERS = {"ML-Decoder": build_decoders, "C-Tran": build_ctran_heads}


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    directory = tmp_path_factory.mktemp("digits")
    data = load_data(demo.write_scenes(directory / "images"))
    extractor = demo.pretrain_backbone(directory).extractor()
    return [cache_features(extractor, split, directory) for split in (data.train, data.val)]


@pytest.mark.parametrize("name", BUILDERS)
def test_digits(name, features, results, benchmark, timer):
    (train, val), accuracies = features, []
    torch.manual_seed(0)
    providers = BUILDERS[name](train.features.shape[1], len(demo.CLASS_NAMES))
    for provider, (head, criterion) in providers.items():
        optimizer = torch.optim.AdamW(head.to(timer.device).parameters(), 3e-3, fused=True)

        def compute_loss(model, inputs, targets, criterion=criterion):
            return criterion(model(inputs).float(), targets.float())

        start = timer.clock()
        fit(head, train, compute_loss, optimizer, description=None)
        seconds = timer.clock() - start
        accuracies.append(score(predict(head, val), val.targets)["mAP"])
        results.digits = [row for row in results.digits if row[:2] != [name, provider]]
        results.digits.append([name, provider, round(accuracies[-1], 2), round(seconds, 3)])
        group, extra_info = f"Training on digits: {name}", {"mAP": accuracies[-1]}
        record_samples(benchmark, group, provider, Samples(1, [seconds]), extra_info)
    assert min(accuracies) >= MIN_ACCURACY
    assert max(accuracies) - min(accuracies) <= MAX_DIFFERENCE
