import numpy as np
import pytest

from mepenal import simulate


def test_each_estimator_sees_the_right_covariates():
    design = simulate.MeasurementError(n=4000, x_params=(2,), z_params=(1, 0), u_var=1, error_var=2)
    estimators = {"riv": simulate.riv(), "true": simulate.error_free(), "naive": simulate.naive()}
    fitted = simulate.replicate(design, estimators, 10)
    slopes = {name: fits.params[:, 1].mean() for name, fits in fitted.items()}
    assert slopes == pytest.approx({"riv": 2, "true": 2, "naive": 1}, abs=0.07)
    assert all(np.all(fits.lower[:, 1] < fits.upper[:, 1]) for fits in fitted.values())


def test_the_family_clusters_and_options_reach_the_model():
    design = simulate.design("P2", x_params=(0.3,), z_params=(0.2, 0), intercept=None, clusters=40)
    results = simulate.naive(penalty=None)(design(rng=0))
    assert (results.model.family.name, results.cov_type) == ("poisson", "jackknife")
    assert np.count_nonzero(results.params) == len(results.params) == 3
