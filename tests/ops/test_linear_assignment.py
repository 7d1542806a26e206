"""The solver on difficult matrices. Ties allow several matchings, so total costs are compared."""

import itertools
import math
import random

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from devtools import DEVICE, ON_GPU
from mlkernels import use_backend
from mlkernels.ops import linear_assignment
from tests.harness.interpreter import checked_interpreter

COST_FACTORIES = {
    "normal": torch.randn,
    "ties": lambda *shape: torch.randint(3, shape).float(),
    "equal": torch.ones,
    "rank one": lambda B, Q, M: torch.rand(B, Q, 1) * torch.rand(B, 1, M),  # Long augmenting paths.
    "shared preferences": lambda B, Q, M: 20 * torch.randn(B, Q, 1) + torch.randn(B, Q, M),
    "shared, transposed": lambda B, Q, M: 20 * torch.randn(B, 1, M) + torch.randn(B, Q, M),
    "last bits": lambda *shape: 2**20 + torch.randint(8, shape) / 8,
    "wide range": lambda *shape: torch.randn(shape) * 10.0 ** torch.randint(-3, 4, shape),
    "near overflow": lambda *shape: (2 * torch.rand(shape) - 1) * 3e38,
    "bfloat16": lambda *shape: torch.randn(shape).bfloat16(),
}


def solve_and_gather_costs(cost, counts):
    """Check that the solution is a full matching; yield each matrix and its selected costs."""
    match = linear_assignment(cost.to(DEVICE), torch.tensor(counts, device=DEVICE)).cpu()
    for matrix, columns, count in zip(cost.double(), match, counts, strict=True):
        rows = (columns >= 0).nonzero()[:, 0]
        assert len(columns[rows].unique()) == len(rows) == min(len(matrix), count)
        assert ((columns >= -1) & (columns < count)).all()
        yield matrix[:, :count], matrix[rows, columns[rows]]


def assert_optimal(cost, counts):
    for matrix, selected in solve_and_gather_costs(cost, counts):
        expected = matrix.numpy()[linear_sum_assignment(matrix.numpy())]
        assert math.fsum(selected) == math.fsum(expected)


@pytest.mark.parametrize("distribution", COST_FACTORIES)
def test_total_equals_scipy(backend, distribution):
    generator = random.Random(distribution)
    for Q, M in ((generator.randint(9, 70), 9), (generator.randint(2, 9), 40), (10, 10)):
        counts = [M, generator.randint(1, M), 0]
        cost = COST_FACTORIES[distribution](3, Q, M)
        for matrix, count in zip(cost, counts, strict=True):
            matrix[:, count:] = generator.choice([torch.nan, -3e38])
        assert_optimal(cost, counts)


@pytest.mark.parametrize(("Q", "M", "distribution"), [(900, 300, "normal"), (100, 130, "ties")])
def test_total_equals_scipy_on_large_matrices(backend, Q, M, distribution):
    assert_optimal(COST_FACTORIES[distribution](1, Q, M), [M])


def test_large_costs_that_are_avoidable_do_not_absorb_the_others(backend):
    """The last query is affordable for one target alone, so its mean cost is about 1e18."""
    cost = torch.randn(4, 12, 12)
    cost[:, -1, 1:] = 1e18
    assert_optimal(cost, [12] * 4)


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's loads")
def test_shared_preferences_do_not_take_quadratically_many_steps():
    """Each step loads one row. From duals of zero, the searches take about M * M / 2 steps."""
    Q, M = 100, 50
    cost = 100 * torch.randn(1, Q, 1) + torch.randn(1, Q, M)
    with checked_interpreter() as stats, use_backend("triton"):
        linear_assignment(cost)
    assert stats.bytes_loaded / (4 * Q) < 7 * M


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e37])
@pytest.mark.parametrize("shape", [(5, 4), (3, 5)], ids=str)
def test_non_finite_costs_are_selected_only_if_unavoidable(backend, shape, scale):
    def get_sort_key(selected):
        finite = [x for x in selected.tolist() if math.isfinite(x)]
        return -len(finite), math.fsum(finite)

    cost = torch.randn(4, *shape) * scale
    is_non_finite = torch.rand(cost.shape) < torch.tensor([0.2, 0.5, 0.8, 1])[:, None, None]
    non_finite = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, cost.shape)]
    for matrix, selected in solve_and_gather_costs(
        torch.where(is_non_finite, non_finite, cost), [shape[1]] * 4
    ):
        wide = matrix if shape[0] < shape[1] else matrix.T
        permutations = itertools.permutations(range(max(shape)), min(shape))
        assert get_sort_key(selected) == min(
            get_sort_key(wide[:, order].diagonal()) for order in permutations
        )


def test_float64_near_overflow():
    cost = torch.tensor([[[1.7e308, -1.7e308], [torch.inf, 1.7e308]]], dtype=torch.float64)
    assert linear_assignment(cost).tolist() == [[0, 1]]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(backend):
    cost = torch.randn(2, 3, 5, 4, device=DEVICE)
    expected = linear_assignment(cost.flatten(0, 1)).unflatten(0, (2, 3))
    assert torch.equal(torch.vmap(linear_assignment)(cost), expected)


def test_invalid_counts_and_sizes_raise():
    cost = torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match="counts must be from 0 to 4"):
        linear_assignment(cost, torch.tensor([1, 5]))
    with pytest.raises(TypeError, match="counts must be int32 or int64"):
        linear_assignment(cost, torch.ones(2))
    with pytest.raises(ValueError, match="B = 2"):
        linear_assignment(cost, torch.tensor([1]))
    with pytest.raises(ValueError, match="at most 8,192 matches"):
        linear_assignment(torch.empty(1, 9000, 9000, device="meta"))


def test_size_above_the_kernel_maximum_uses_scipy():
    cost = torch.arange(5000.0, device=DEVICE).view(1, 1, -1).neg()
    assert linear_assignment(cost).item() == 4999
    with use_backend("triton"), pytest.raises(RuntimeError, match="kernel maximum of 4,096"):
        linear_assignment(cost)
