import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from mepenal import RIV, SIMEX, LocalPolynomial, errors, simulate


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.savefig(io.BytesIO(), format="raw", dpi=20)


@pytest.fixture(scope="module")
def draw():
    return simulate.MeasurementError(z_params=(1, 0), error_dist="laplace", error_var=0.3)(0)


@pytest.fixture(scope="module")
def results(draw):
    exact = pd.DataFrame(draw.exog, columns=[r"_$\cost$", "z2"])
    return RIV(draw.endog, exact, draw.mismeasured, draw.instruments).fit()


def line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def test_path(results, draw, ax):
    assert results.plot_path(ax=ax) is ax
    ends = sorted(line.get_ydata()[-1] for line in ax.lines[:-1])
    assert_allclose(ends, sorted(results.path.params.iloc[-1, 1:] * draw.observed.std(axis=0)))
    assert ax.lines[-1].get_xdata()[0] == results.alpha
    assert any("cost" in text.get_text() for text in ax.get_legend().texts)


def test_criterion(results, ax):
    validated = results.model.fit(criterion="cv")
    validated.plot_criterion(ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), validated.path.criterion)
    assert len(ax.collections) == 1
    with pytest.raises(ValueError, match="no path"):
        results.model.fit(penalty=None).plot_criterion(ax=ax)


def test_coefficients(results, ax):
    results.plot_coefficients(ax=ax)
    for label, fit in ("corrected", results), ("naive", results.naive()):
        assert_allclose(line(ax, label).get_xdata(), fit.params[results.selected])
    limits = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert_allclose(limits, results.conf_int().loc[results.selected])


def test_selection_frequencies(results, ax):
    found = results.bootstrap(20)
    found.plot(ax=ax)
    widths = [bar.get_width() for bar in ax.patches]
    assert_allclose(sorted(widths), sorted(found.selection_frequency.iloc[1:]))


def test_sensitivity(results, ax):
    found = results.sensitivity()
    found.plot(ax=ax)
    assert_allclose(line(ax, "estimate").get_ydata(), found.params["x1"])


def test_simex(draw, ax):
    fit = SIMEX.from_formula("y ~ z1 + x1", draw.frame(), errors.Known(var={"x1": 0.3})).fit()
    fit.plot_simex(ax=ax)
    assert_allclose(line(ax, "extrapolated to no error").get_xydata(), [[-1, fit.params["x1"]]])
    assert_allclose(line(ax, "naive").get_xydata(), [[0, fit.naive().params["x1"]]])


def test_curve(draw, results, ax):
    known = errors.Known(var={"x1": 0.3}, dist="laplace")
    fit = LocalPolynomial.from_formula("y ~ x1", draw.frame(), known).fit()
    x, y = line(fit.plot_curve(ax=ax), "estimate").get_data()
    assert_allclose(y, fit.predict({"x1": x}))
    for method in results.plot_curve, results.plot_simex:
        with pytest.raises(ValueError, match="Only a"):
            method(ax=ax)
