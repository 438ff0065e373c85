import numpy as np
import pytest
from numpy.testing import assert_allclose

from mepenal.models.known.stacks import factorize, solver
from mepenal.models.known.vectors import RowVectors


def test_row_vectors_act_as_the_matrix_that_they_stand_for():
    normal = np.random.default_rng(0).normal
    exog, level, weights, more = normal(size=(50, 4)), *normal(size=(3, 50))
    amounts, directions, matrix = normal(size=(2, 50)), normal(size=(2, 4)), normal(size=(5, 3))
    plain = RowVectors.of(exog)
    ours = plain.times(level).plus(amounts, directions).beside(more[None]) @ matrix
    dense = np.column_stack([exog * level[:, None] + amounts.T @ directions, more]) @ matrix
    assert_allclose(ours.take(), dense)
    assert_allclose(ours.total(weights), weights @ dense)
    assert_allclose(ours.products(weights), dense.T * weights @ dense)
    assert_allclose(ours.products(weights, plain), dense.T * weights @ exog)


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
