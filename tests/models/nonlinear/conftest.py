import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

FAMILIES = {
    "logit": ("binomial", special.expit),
    "probit": ("probit", special.ndtr),
    "poisson": ("poisson", np.exp),
    "gamma": ("gamma", np.exp),
}


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="session")
def families():
    return FAMILIES


@pytest.fixture(scope="session")
def draw():
    """Simulate x1 to x3, each with an instrument and a dependence on z, under a true predictor."""

    def simulate(name, predictor, n=600, seed=0, latent=stats.norm, error=stats.norm):
        rng = np.random.default_rng(seed)

        def noise(dist):
            return (dist.rvs(size=(3, n), random_state=rng) - dist.mean()) / dist.std()

        z, z2, z3, *w = rng.normal(size=(7, n))
        x = np.array(w[:3]) + 0.4 * z + 0.8 * noise(latent)
        data = pd.DataFrame({"z": z, "z2": z2, "z3": z3})
        data[["w1", "w2", "w3", "w4"]], data[["x1", "x2", "x3"]] = np.transpose(w), x.T
        mean = FAMILIES[name][1](data.eval(predictor).to_numpy())
        data[["x1", "x2", "x3"]] += noise(error).T
        if name == "gamma":
            return data.assign(y=rng.gamma(3, mean / 3))
        return data.assign(y=rng.poisson(mean) if name == "poisson" else 1 * (rng.random(n) < mean))

    return simulate
