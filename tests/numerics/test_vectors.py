"""Matrices that are never laid out, against the arrays that they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Rows
from mepenal.linalg.matrix import RowVectors, cross_products, laid_out, read
from mepenal.linalg.table import Table, ones
from mepenal.sampling.design import Sampling
from mepenal.sampling.meat import Meat

NOBS = 700


def indicators(codes):
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def mixed(rng):
    """Dense and sparse blocks in turn, and the same as one array."""
    first, second = indicators(rng.integers(50, size=NOBS)), indicators(np.arange(NOBS) % 9)
    blocks = [ones(NOBS), first, rng.normal(3, 1, (NOBS, 4)), second]
    return Table(NOBS, blocks), np.hstack([blocks[0], first.toarray(), blocks[2], second.toarray()])


def test_row_vectors_act_as_the_matrix_that_they_stand_for(rng):
    normal = rng.normal
    exog, level, weights, more = normal(size=(50, 4)), *normal(size=(3, 50))
    amounts, directions, matrix = normal(size=(2, 50)), normal(size=(2, 4)), normal(size=(5, 3))
    plain = RowVectors.of(exog)
    ours = plain.times(level).plus(amounts, directions).beside(more[None]) @ matrix
    dense = np.column_stack([exog * level[:, None] + amounts.T @ directions, more]) @ matrix
    assert_allclose(ours.take(), dense)
    assert_allclose(ours.total(weights), weights @ dense)
    assert_allclose(ours.products(weights), dense.T * weights @ dense)
    assert_allclose(ours.products(weights, plain), dense.T * weights @ exog)
    assert_allclose(cross_products(ours, weights, amounts.T), dense.T * weights @ amounts.T)


def test_a_table_with_sparse_blocks_reads_as_an_array(mixed, rng):
    table, matrix = mixed
    columns, shift = rng.permutation(table.width)[:40], rng.normal(size=40)
    rows, coef = rng.integers(NOBS, size=90), rng.normal(size=table.width)
    expected = matrix[5:650, columns] - shift
    assert_allclose(table.take(columns, shift, slice(5, 650)), expected)
    assert_allclose(read(table, columns, shift, slice(5, 650)).take(), expected)
    assert_allclose(table.columns(columns).rows(rows).take(), matrix[rows][:, columns])
    assert_allclose(table.dot(coef), matrix @ coef)


def test_the_operators_on_sparse_rows_match_numpy(mixed, rng):
    table, matrix = mixed
    shift, frame = rng.normal(size=table.width), rng.normal(size=(table.width, 40))
    first, second = rng.normal(size=(2, NOBS, 1))
    few, weights, rows = rng.normal(size=(NOBS, 40)), rng.normal(size=NOBS), np.arange(3, 600, 7)
    ours, dense = read(table, None, shift), matrix - shift
    found, expected = (few + m @ frame * first + m[:, 20:60] * second for m in (ours, dense))
    assert isinstance(found, RowVectors)
    assert_allclose(found.take(), expected, atol=1e-10)
    assert_allclose(found @ frame[0], expected @ frame[0], atol=1e-10)
    assert_allclose(weights @ found, weights @ expected, atol=1e-9)
    assert_allclose(laid_out(found[rows]), expected[rows], atol=1e-10)
    for left, right in (found, None), (found, ours), (found, few), (few, found):
        both = expected if right is None else laid_out(right)
        products = laid_out(left).T * weights @ both
        assert_allclose(cross_products(left, weights, right), products, atol=1e-8)


@pytest.mark.parametrize("n_groups", [None, 6, 400])
def test_the_meat_of_sparse_rows_is_that_of_the_array(mixed, rng, n_groups):
    table, matrix = mixed
    shift, weights = rng.normal(size=table.width), rng.random(NOBS)
    groups = n_groups and rng.integers(n_groups, size=NOBS)
    found, expected = (Meat(m, weights, groups) for m in (read(table, None, shift), matrix - shift))
    assert_allclose(Sampling(NOBS).total(found), Sampling(NOBS).total(expected), atol=1e-8)


@pytest.mark.parametrize("as_array", [False, True])
def test_a_root_keeps_its_digits_beside_columns_that_repeat_others(mixed, rng, as_array):
    """Both factors hold every level, so they repeat the intercept."""
    table, matrix = mixed
    noise = rng.normal(size=NOBS)
    near = matrix[:, 1:55] @ rng.normal(size=54) + 1e-9 * noise
    blocks = [matrix, near] if as_array else [*table.blocks, near]
    weights = rng.uniform(0.5, 1.5, NOBS)
    weights /= weights.mean()
    sample = SampleMoments.of(Rows(Table(NOBS, blocks), Sampling(NOBS, weights)), intercept=True)
    covariance = np.cov(np.column_stack([matrix[:, 1:], near]).T, aweights=weights, ddof=0)
    assert_allclose((sample.root.T @ sample.root)[1:, 1:], covariance, atol=1e-12)
    assert np.flatnonzero(~sample.independent(np.arange(64))).tolist() == [50, 63]
    roots, kept = np.sqrt(weights / NOBS), np.delete(np.arange(64), [50, 63])
    left = np.linalg.lstsq(matrix[:, kept] * roots[:, None], noise * roots, rcond=None)[1]
    found = np.linalg.qr(sample.root[:, [*kept, 64]], mode="r")[-1, -1]
    assert abs(found) == pytest.approx(1e-9 * np.sqrt(left[0]), rel=1e-4)


@pytest.mark.parametrize(("gap", "unit"), [(1, 1), (1e-4, 1), (1, 1e-22), (1, 1e25)])
def test_rough_products_keep_four_digits_in_every_direction(rng, gap, unit):
    values, weights = rng.normal(size=(2000, 40)), rng.random(2000)
    values[:, 1] = unit * (values[:, 0] + gap * values[:, 1])
    whitener = np.linalg.inv(np.linalg.qr(values * np.sqrt(weights)[:, None], mode="r"))
    found = cross_products(values, weights, rough=True)
    assert_allclose(whitener.T @ found @ whitener, np.eye(40), atol=1e-4)
