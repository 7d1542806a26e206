"""Whole training steps and inference, through the fused passes and cached launches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels import FusedMLDecoder, TransFG, ops, use_backend
from mlkernels.backends.cuda_graph import capture_graph, synchronizes
from mlkernels.cli import _accuracy
from mlkernels.cli._accuracy import compute_relative_error
from mlkernels.cli.check.models import Batch, build_model
from mlkernels.utils.torch_private import tree_leaves, tree_map_only

_TOLERANCE_FACTOR = 3  # A step accumulates the errors of several ops.
_DROPOUT_P = 0.25
_LOSS_SCALE = 64  # It keeps float16 gradients out of the subnormal range.
_RELATIVE_STEP = 1e-4
_MAX_FINITE_DIFFERENCE_ERROR = 2e-3


class Step:
    """A head's training step and inference. Half precision trains under autocast."""

    def __init__(self, head: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.head: Any = deepcopy(head).to(device, torch.promote_types(dtype, torch.float32))
        frozen: Any = deepcopy(head).to(device, dtype)
        self.inference_model, self.device, self.dtype = frozen.for_inference(), device, dtype

    def __call__(self, batch: Batch) -> list[Tensor]:
        """Return the loss, the logits, every gradient, and the results of inference."""
        parameters = [p for p in self.head.parameters() if p.requires_grad]
        x = batch.x.detach().to(parameters[0].dtype).requires_grad_()
        # By default, cuDNN would run the patch embeddings in TF32.
        with torch.backends.cudnn.flags(enabled=False):
            loss, logits = self.compute_loss(x, batch.labels)
            results = [loss, logits, *torch.autograd.grad(_LOSS_SCALE * loss, [x, *parameters])]
            with torch.no_grad():
                results += tree_leaves(self.inference_model(x.to(self.dtype)))
                if isinstance(self.head, TransFG):
                    results.append(self.inference_model.parts(x.to(self.dtype)).rollout)
        return [result.detach() for result in results]

    def compute_loss(self, x: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
        """Return the training loss and the logits."""
        dtype = self.dtype if self.dtype.itemsize == 2 else None
        with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
            if isinstance(self.head, FusedMLDecoder):
                logits = self.head(x)
                return ops.asymmetric_loss(logits, labels), logits
            output = self.head(x, labels=labels)
            return output.loss, output.logits

    def run_eagerly(self, batches: list[Batch]) -> list[list[Tensor]]:
        """Return the results of each batch, with the batch's index as the seed."""
        results = []
        for seed, batch in enumerate(batches):
            torch.manual_seed(seed)
            results.append(self(batch))
        return results

    def run_in_graph(self, batches: list[Batch]) -> list[list[Tensor]]:
        """`run_eagerly` as replays of one CUDA graph; empty if the backends synchronize."""
        static_batch = tree_map_only(Tensor, torch.clone, batches[0])
        static_results: list[Tensor] = []

        def run_static_batch() -> None:
            static_results[:] = self(static_batch)

        if synchronizes(run_static_batch):  # As the torch backend's assignment solver does.
            return []
        graph, results = capture_graph(run_static_batch), []
        for seed, batch in enumerate(batches):
            for static, tensor in zip(tree_leaves(static_batch), tree_leaves(batch), strict=True):
                static.copy_(tensor)
            torch.manual_seed(seed)
            graph.replay()
            results.append([result.clone() for result in static_results])
        return results

    def run_every_way(self, batches: list[Batch]) -> list[list[Tensor]]:
        """Return `run_eagerly`'s results, followed on a GPU by `run_in_graph`'s."""
        results = self.run_eagerly(batches)
        return results + self.run_in_graph(batches) if self.device.type == "cuda" else results


def get_tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """Return a head's maximum relative error."""
    return _TOLERANCE_FACTOR * _accuracy.get_tolerance(device, dtype)


def measure_step_error(name: str, device: torch.device, dtype: torch.dtype) -> float:
    """Return the error of the head `name` against float64, on the backends that users get.

    The first batch goes through Triton's JIT, and the second through the cached launches.
    """
    head, batches = _build_model_and_batches(name, device)
    actual = Step(head, device, dtype).run_every_way(batches)
    with use_backend("torch"):
        return _compare_runs(actual, Step(head, device, torch.float64).run_eagerly(batches))


def measure_dropout_error(device: torch.device, dtype: torch.dtype) -> float:
    """Return the error of ML-Decoder's step with dropout, on Triton.

    No float64 kernel draws the same masks, so the reference is IEEE float32 with the same seeds,
    which is itself checked against a finite difference.
    """
    head, batches = _build_model_and_batches("FusedMLDecoder", device, dropout=_DROPOUT_P)
    with use_backend("triton"):
        actual = Step(head, device, dtype).run_every_way(batches)
        with _disable_tf32():
            reference = Step(head, device, torch.float32)
            expected = reference.run_eagerly(batches)
            if dtype == torch.float32:
                _check_dropout_statistics(device)
                _check_finite_difference(reference, batches[0], expected[0][2:])
    return _compare_runs(actual, expected)


@torch.no_grad()
def measure_nan_propagation(device: torch.device, dtype: torch.dtype) -> float:
    """Return 0 if a NaN feature reaches all logits of its sample and no others, else infinity.

    cuBLASLt's ReLU epilogue can return 0 for NaN, which would make that sample's logits finite.
    """
    head, batches = _build_model_and_batches("FusedMLDecoder", device)
    x = batches[0].x.to(dtype)
    x[0, 0, 0, 0] = torch.nan
    logits = Step(head, device, dtype).inference_model(x)
    return 0.0 if logits[0].isnan().all() and logits[1:].isfinite().all() else math.inf


def _build_model_and_batches(
    name: str, device: torch.device, **options: Any
) -> tuple[nn.Module, list[Batch]]:
    head, batches = build_model(name, device, **options)
    return head, tree_map_only(Tensor, lambda tensor: tensor.to(device), batches)


def _compare_runs(actual: list[list[Tensor]], expected: list[list[Tensor]]) -> float:
    """`actual` holds one or more runs over the batches of `expected`."""
    expected = expected * (len(actual) // len(expected))
    return compute_relative_error(tree_leaves(actual), tree_leaves(expected))


def _check_dropout_statistics(device: torch.device) -> None:
    factors = ops.relu_dropout(torch.ones(256, 256, device=device), _DROPOUT_P)
    drop_rate, mean = (factors == 0).float().mean().item(), factors.mean().item()
    if not (abs(drop_rate - _DROPOUT_P) < 0.01 and abs(mean - 1) < 0.02):  # Six deviations.
        raise AssertionError(f"p={_DROPOUT_P} drops {drop_rate:.3f} and scales by {mean:.3f}")


@torch.no_grad()
def _check_finite_difference(step: Step, batch: Batch, gradients: list[Tensor]) -> None:
    """Check the derivative along the gradient, which a wrong mask in backward changes."""
    tensors = [batch.x, *(p for p in step.head.parameters() if p.requires_grad)]
    pairs = list(zip(tensors, gradients, strict=False))  # Inference results follow the gradients.
    deltas = [_RELATIVE_STEP * t.norm() / grad.norm() * grad for t, grad in pairs]
    actual = sum((d * grad).sum().item() for d, (_, grad) in zip(deltas, pairs, strict=True))
    losses = []
    for factor in (1, -2):
        for tensor, delta in zip(tensors, deltas, strict=True):
            tensor.add_(delta, alpha=factor)
        torch.manual_seed(0)
        losses.append(_LOSS_SCALE * step.compute_loss(*batch)[0].item())
    expected = (losses[0] - losses[1]) / 2
    if not abs(actual / expected - 1) <= _MAX_FINITE_DIFFERENCE_ERROR:
        raise AssertionError(f"the gradient is {actual / expected:.4f} times a finite difference")


@contextmanager
def _disable_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
