import numpy as np
import pytest
import torch
from timm.loss import AsymmetricLossMultiLabel
from torch.testing import assert_close

from devtools import DEVICE, ON_GPU
from devtools.launch_counter import record_launches
from mlkernels import AsymmetricLoss

SIZES = [37, 3000]  # Below and above the minimum size of the chunked CPU path.


def make_inputs(class_count, scale=3):
    logits = (scale * torch.randn(4, class_count, device=DEVICE)).requires_grad_()
    return logits, (torch.rand_like(logits) < 0.1).float()


def compute_loss_and_gradient(loss, logits, *args, **kwargs):
    value = loss(logits, *args, **kwargs)
    return value, torch.autograd.grad(value.sum(), logits)[0]


@pytest.mark.parametrize("focal_weight", ["attached", "detached"])
def test_golden(golden, backend, focal_weight):
    file = golden("asymmetric_loss")
    loss = AsymmetricLoss(reduction="sum", disable_torch_grad_focal_loss=focal_weight == "detached")
    actual = compute_loss_and_gradient(
        loss, file["input.logits"].requires_grad_(), file["input.targets"]
    )
    assert_close(actual, (file["output.loss"], file[f"output.input_grad_{focal_weight}"]))


@pytest.mark.parametrize("class_count", SIZES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"smoothing": 0.1, "reduction": "mean"},
        {"pos_weight": 2.0, "reduction": "none"},
        {"pos_weight": 2.0},
    ],
    ids=str,
)
def test_equals_timm(backend, class_count, options):
    inputs = make_inputs(class_count)
    actual, expected = (
        compute_loss_and_gradient(cls(**options).to(DEVICE), *inputs)
        for cls in (AsymmetricLoss, AsymmetricLossMultiLabel)
    )
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("class_count", SIZES)
@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize(("neg", "pos", "clip"), [(4, 0, 0.05), (0.5, 0.25, 0.05), (1.5, 0.5, 0)])
def test_saturated_half_logits_stay_finite(backend, class_count, label, neg, pos, clip):
    logits = torch.tensor([-100.0, 100.0], device=DEVICE)[:, None].repeat(2, class_count).half()
    loss = AsymmetricLoss(neg, pos, clip)
    value, grad = compute_loss_and_gradient(
        loss, logits.requires_grad_(), torch.full_like(logits, label)
    )
    assert value.dtype == torch.float32
    assert 0 < value < torch.inf
    assert grad.isfinite().all()


@pytest.mark.parametrize("class_count", SIZES)
def test_nan_logit_gives_a_nan_loss(backend, class_count):
    logits, targets = make_inputs(class_count)
    for label in (0, 1):
        targets[0, 0] = label
        corrupted = logits.detach().index_put_((torch.tensor(0),) * 2, logits.new_tensor(torch.nan))
        assert AsymmetricLoss()(corrupted, targets).isnan()


@pytest.mark.parametrize("shape", [(1, 140_000), (300, 500)])
def test_multiple_chunks_with_second_order(shape):
    logits = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    targets, weight = torch.rand(shape) < 0.01, torch.rand(shape[1])
    results = []
    for reduction in ("sum", "none"):
        value = AsymmetricLoss(reduction=reduction, weight=weight)(logits, targets).sum()
        (first,) = torch.autograd.grad(value, logits, retain_graph=True)
        (differentiable,) = torch.autograd.grad(value, logits, create_graph=True)
        results.append((value, first, torch.autograd.grad(differentiable.square().sum(), logits)))
    assert_close(*results)


def test_class_weights_can_be_learned():
    logits, targets = make_inputs(3000)
    weight = torch.ones(3000, device=DEVICE, requires_grad=True)
    (grad,) = torch.autograd.grad(
        AsymmetricLoss(reduction="sum", weight=weight)(logits, targets), weight
    )
    assert_close(grad, AsymmetricLoss(reduction="none")(logits, targets).sum(0))


def test_one_kernel_each_way_and_the_reduction():
    logits = torch.empty(256, 9605, device="meta", dtype=torch.bfloat16, requires_grad=True)
    targets, one = torch.empty_like(logits), torch.empty((), device="meta")
    records = record_launches(
        lambda: torch.autograd.grad(AsymmetricLoss()(logits, targets), logits, one)
    )
    kernel = "asymmetric_loss_kernel"
    assert [record.name for record in records] == [kernel, "sum_partials_kernel", kernel]


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion would end the process")
def test_labels_out_of_range_raise(backend):
    logits, targets = make_inputs(5)
    with pytest.raises(ValueError, match="from 0 to 1, got values from -1 to"):
        AsymmetricLoss()(logits, targets - 1)
    with pytest.raises(ValueError, match="from -1 to 4, got values from 5 to 5"):
        AsymmetricLoss()(logits, positives=torch.full((4, 1), 5))


def test_invalid_arguments_raise():
    logits, targets = make_inputs(5)
    with pytest.raises(ValueError, match=r"targets must be \[B, N\], got \[4\]"):
        AsymmetricLoss()(logits, targets[:, 0])
    with pytest.raises(TypeError, match="either targets"):
        AsymmetricLoss()(logits)
    with pytest.raises(TypeError, match="class indices"):
        AsymmetricLoss()(logits, positives=targets)
    for name, value in {
        "gamma_neg": -1,
        "smoothing": 1,
        "reduction": "",
        "ignore_index": 0,
    }.items():
        with pytest.raises(ValueError, match=name):
            AsymmetricLoss(**{name: value})
    with pytest.raises(ValueError, match=r"targets \[5, 4, 1\] does not match logits \[4, 5, 1\]"):
        AsymmetricLoss()(logits[..., None], targets.T[..., None])
    with pytest.raises(ValueError, match=r"pos_weight must be \[N\] with N = 5"):
        AsymmetricLoss(pos_weight=torch.ones(4, device=DEVICE))(logits, targets)


def test_class_count_above_the_limit_raises():
    logits = torch.empty(1, 2**24 + 1, device="meta")
    with pytest.raises(ValueError, match="at most 16,777,216, got 16777217"):
        AsymmetricLoss()(logits, logits)


@pytest.mark.parametrize("reduction", ["batchmean", "mean", "none"])
@pytest.mark.parametrize("shape", [(12,), (2, 10, 4), (2, 1, 3, 5)], ids=str)
def test_any_rank_equals_timm(backend, shape, reduction):
    logits = torch.randn(shape, device=DEVICE, requires_grad=True)
    targets, weight = torch.rand_like(logits) < 0.3, torch.rand(shape[-1], device=DEVICE)
    actual, expected = (
        compute_loss_and_gradient(cls(reduction=reduction, weight=weight), logits, targets)
        for cls in (AsymmetricLoss, AsymmetricLossMultiLabel)
    )
    assert_close(actual, expected)


def test_positives_of_a_higher_rank_equal_dense_targets():
    logits, positives = torch.randn(2, 3, 5), torch.randint(5, (2, 3, 1))
    targets = torch.zeros(2, 3, 5).scatter(2, positives, 1)
    assert_close(AsymmetricLoss()(logits, positives=positives), AsymmetricLoss()(logits, targets))


def test_scalar_pos_weight_on_the_cpu_is_not_copied_to_the_device():
    logits = torch.empty(4, 5, device="meta")
    records = record_launches(lambda: AsymmetricLoss(pos_weight=2.0)(logits, logits))
    assert not any("copy" in record.name for record in records)


@pytest.mark.gpu
def test_scalar_pos_weight_does_not_synchronize():
    inputs, criterion = make_inputs(37), AsymmetricLoss(pos_weight=2.0)
    expected = AsymmetricLossMultiLabel(pos_weight=2.0).to(DEVICE)(*inputs)
    criterion(*inputs)  # Compiles the kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = criterion(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


@pytest.mark.parametrize("convert", [list, set, np.array, torch.tensor])
@pytest.mark.parametrize("rows", [[[3, 0, 3], [], [36], [1, 2]], [[]] * 4])
def test_positives_as_lists_equal_dense_targets(rows, convert):
    logits, targets = make_inputs(37)[0], torch.zeros(4, 37, device=DEVICE)
    for row, indices in zip(targets, rows, strict=True):
        row[indices] = 1
    actual = AsymmetricLoss()(logits, positives=[convert(row) for row in rows])
    assert_close(actual, AsymmetricLoss()(logits, targets))


@pytest.mark.parametrize("rows", [[1, 2], [[1.0], []], [[True], [False]], [["a"], []], [[[1]], []]])
def test_positives_that_are_not_lists_of_indices_raise(rows):
    with pytest.raises(TypeError, match="one list of integer class indices"):
        AsymmetricLoss()(torch.zeros(2, 5), positives=rows)
