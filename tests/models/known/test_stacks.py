import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal.linalg.stacks import factorize, solver


@pytest.mark.parametrize("count", [1, 37])
def test_stacked_systems_match_numpy(count):
    rng = np.random.default_rng(0)
    roots, vectors = rng.normal(size=(count, 5, 8)), rng.normal(size=(5, 37))
    matrices = roots @ roots.swapaxes(1, 2)
    solve, pivots = solver(matrices.T.copy())
    assert_allclose(solve(vectors).T, np.linalg.solve(matrices, vectors.T[..., None])[..., 0])
    assert_allclose(pivots.prod(axis=1) ** 2, np.linalg.det(matrices))


def test_a_singular_matrix_has_a_square_root():
    roots = np.random.default_rng(0).normal(size=(9, 4, 2))
    matrices = roots @ roots.swapaxes(1, 2)
    factorize(stack := matrices.T.copy())
    lower = np.tril(stack.transpose(2, 0, 1))
    assert_allclose(lower @ lower.swapaxes(1, 2), matrices, atol=1e-9)
