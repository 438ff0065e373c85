import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mepenal
from mepenal import errors, simulate

KNOWN = errors.Known(var={"x1": 0.3}, dist="laplace")
MODELS = {
    "RIV": ("y ~ z1 + z2 | x1 | w1 + w2",),
    "PenalizedGLM": ("y ~ z1 + z2 + x1",),
    "CorrectedGLM": ("y ~ z1 + z2 + x1", KNOWN),
    "OrthogonalQuantile": ("y ~ z1 + z2 + x1", errors.Known(var={"x1": 0.3})),
    "SIMEX": ("y ~ z1 + z2 + x1", KNOWN),
    "Calibration": ("y ~ z1 + z2 + x1", KNOWN),
    "ModifiedMoments": ("y ~ z1 + z2 + x1", KNOWN),
    "LocalPolynomial": ("y ~ x1", KNOWN),
}
CASES = [(name, "gaussian") for name in MODELS] + [("RIV", "gamma"), ("CorrectedGLM", "poisson")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def fitted(request):
    name, family = request.param
    design = simulate.MeasurementError(
        n=400, family=family, x_params=(0.5,), z_params=(0.5, 0), n_instruments=2, u_var=0.5,
        error_var=0.3, error_dist="laplace", clusters=80, icc=0.2,
    )  # fmt: skip
    data = design(0).frame().assign(weight=np.linspace(1, 2, 400))
    formula, *known = MODELS[name]
    rows = {"family": family, "groups": "group", "weights": "weight"}
    return getattr(mepenal, name).from_formula(formula, data, *known, **rows).fit(), data


def test_saving_and_pickling(fitted, tmp_path):
    results, data = fitted
    results.save(tmp_path / "fit")
    for copy in mepenal.load(tmp_path / "fit"), pickle.loads(pickle.dumps(results)):
        assert str(copy.summary()) == str(results.summary())
        assert_allclose(copy.predict(data), results.fittedvalues)
        assert_allclose(copy.get_prediction(data).se_mean, results.get_prediction().se_mean)


def test_inference(fitted):
    results, _ = fitted
    fits = {"naive": results.naive(), "corrected": results, "debiased": results.debiased()}
    frame = mepenal.compare(fits).summary_frame()
    assert frame["debiased"].notna().all(axis=None)
    ratios = results.bootstrap(12).bse / results.bse
    assert 0.4 < ratios.median() < 2.5


def test_sensitivity_passes_through_the_fit(fitted):
    results, _ = fitted
    if isinstance(results.model, mepenal.PenalizedGLM):
        pytest.skip("It corrects nothing.")
    assumed = results.sensitivity(values=[0.9]).assumed
    found = results.sensitivity(values=[assumed, 1]).params
    assert_allclose(found.iloc[0], results.params[found.columns], atol=0.02)
