"""Cross-products, their square root and the sweep operator, against plain NumPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Rows
from mepenal.linalg.products import Scaled, products, thin_product
from mepenal.linalg.sweep import sweep_fits
from mepenal.linalg.table import Table, ones
from mepenal.sampling.design import Sampling
from mepenal.sampling.meat import Meat


def mixed_table(nobs, width):
    """Row-major, column-major, reversed and read-only blocks, and the same as one matrix."""
    rng = np.random.default_rng(nobs + width)
    blocks = [
        ones(nobs),
        rng.normal(5, 2, (nobs, width)),
        np.asfortranarray(rng.normal(size=(nobs, 2))),
        rng.normal(size=(2 * nobs, 3))[::-2, ::2],
    ]
    blocks[1].flags.writeable = False
    return Table(nobs, blocks), np.hstack(blocks)


def test_table_reads_any_layout_and_survives_pickling():
    table, matrix = mixed_table(301, 4)
    columns, shift = np.array([8, 0, 2, 5]), np.arange(4.0)
    for copy in (table, pickle.loads(pickle.dumps(table))):
        assert_array_equal(copy.take(columns, shift, slice(7, 290)), matrix[7:290, columns] - shift)


def test_table_copies_rows_and_refuses_those_it_lacks():
    table, matrix = mixed_table(301, 4)
    for rows in np.random.default_rng(0).integers(301, size=150), matrix[:, 1] > 5:
        assert_array_equal(table.rows(rows).take(), matrix[rows])
    with pytest.raises(IndexError):
        table.rows(np.array([301]))


@pytest.mark.parametrize(
    ("nobs", "width"), [(3, 1), (1001, 9), (700, 130), (500, 330), (90_000, 60)]
)
def test_products_match_blas(nobs, width):
    table, matrix = mixed_table(nobs, width)
    rng = np.random.default_rng(0)
    shift, factors = rng.normal(size=table.width), rng.random(nobs)
    values = matrix - shift
    assert_allclose(products(table, shift), values.T @ values, atol=1e-9 * nobs)
    parts = [
        Scaled(c, rng.random(len(c)), rng.normal(size=table.width))
        for c in (np.arange(table.width), np.array([3, 1]))
    ]
    scores = np.hstack(
        [values[:, c] * s * (factors * (values @ by))[:, None] for c, s, by in parts]
    )
    expected = scores.T @ scores
    for dtype, precision in ((np.float64, 1e-12), (np.float32, 1e-5)):
        found = products(table, shift, factors, parts, dtype)
        assert_allclose(found, expected, atol=precision * expected.max())


def test_thin_product_matches_blas():
    rng = np.random.default_rng(0)
    few, matrix = rng.normal(size=(5, 37)), np.asfortranarray(rng.normal(size=(37, 301)))
    assert_allclose(thin_product(few, matrix), few @ matrix, atol=1e-12)


@pytest.mark.parametrize(("nobs", "width"), [(400, 5), (20, 40)], ids=["tall", "wide"])
def test_root_holds_the_weighted_covariance_with_and_without_a_fold(nobs, width):
    table, matrix = mixed_table(nobs, width)
    weights = np.random.default_rng(0).uniform(0.2, 2, nobs)
    whole = SampleMoments.of(
        Rows(table, Sampling(table.nobs, weights / weights.mean())), intercept=True
    )
    for sample, rows in ((whole, slice(None)), (whole.without(np.arange(5))[0], slice(5, None))):
        expected = np.cov(matrix[rows, 1:].T, aweights=weights[rows], ddof=0)
        assert_allclose((sample.root.T @ sample.root)[1:, 1:], expected, atol=1e-12)
        assert_allclose(sample.shift[1:], np.average(matrix[rows, 1:], 0, weights[rows]))


def test_sweeping_in_and_out_gives_each_regression():
    rng = np.random.default_rng(0)
    values, supports = rng.normal(size=(50, 10)), rng.random((12, 8)) < 0.5
    gram = values.T @ values
    coefs, residuals = sweep_fits(gram[:8, :8], gram[8:, :8], gram[8:, 8:], supports)
    for support, coef, squares in zip(supports, coefs, residuals, strict=True):
        fit = np.linalg.lstsq(values[:, :8][:, support], values[:, 8:], rcond=None)[0]
        errors = values[:, 8:] - values[:, :8][:, support] @ fit
        assert_allclose(coef[:, support], fit.T, atol=1e-12)
        assert_allclose(squares, errors.T @ errors)


def test_meat_adds_up_clusters_that_span_its_pieces():
    rng = np.random.default_rng(0)
    scores, groups = rng.normal(size=(600, 3)), rng.integers(150, size=600)
    pieces = [Meat(scores[i : i + 50], None, groups[i : i + 50]) for i in range(0, 600, 50)]
    sums = np.array([scores[groups == group].sum(axis=0) for group in range(150)])
    assert_allclose(Sampling(600).total(sum(pieces[1:], pieces[0])), sums.T @ sums)
