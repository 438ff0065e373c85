import json

import pytest

from mepenal import simulate


@pytest.fixture(scope="session")
def flchain(read_data):
    return read_data("survival/flchain").rename(columns={"lambda": "lam"})


@pytest.fixture(scope="session")
def from_r(data_file):
    """What R computes on flchain, with its formulas in this package's spelling."""
    text = data_file("survival/reference.json").read_text(encoding="utf-8")
    return json.loads(text.replace("log(lambda)", "log(lam)").replace("log(", "np.log("))


@pytest.fixture
def cohort():
    data = simulate.design("cox", n=600, n_exact=3)(rng=1).frame()
    return data.assign(site=data.index % 4)
