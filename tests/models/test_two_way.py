import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, PenalizedGLM


def panel(seed, firms=40, years=8, shared=1.0):
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(firms * years), years)

    def mixed():
        effects = rng.normal(size=firms)[firm] + rng.normal(size=years)[year]
        return shared * effects + rng.normal(size=len(firm))

    x, z = mixed(), mixed()
    readings = {f"x{j}": x + 0.5 * rng.normal(size=len(x)) for j in (1, 2)}
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "z": z, "y": x + mixed(), **readings})


def test_wagepan_matches_pyfixest(data_file, read_data):
    peer = json.loads(data_file("panels/reference.json").read_text())["two_way"]
    peer, data = peer["wagepan_ols_pyfixest"], read_data("panels/wagepan")
    for groups in ["nr", "year"], data[["year", "nr"]], data[["nr", "year"]].to_numpy():
        model = PenalizedGLM.from_formula(peer["model"].split(": ")[1], data, groups=groups)
        results = model.fit(penalty=None)
        assert_allclose(results.bse, pd.Series(peer["se_default"]), rtol=1e-6)
        assert results.df_inference == peer["df_t"]


@pytest.mark.parametrize("shared", [0.0, 1.0])
def test_default_intervals_cover_with_eight_years(shared):
    held = []
    for seed in range(250):
        data = panel(seed, shared=shared)
        model = PenalizedGLM(data.y, data[["x", "z"]], groups=data[["firm", "year"]])
        lower, upper = model.fit(penalty=None).conf_int().loc["x"]
        held.append(lower < 1 < upper)
    assert np.mean(held) > 0.93


def test_a_negative_variance_is_raised_to_that_of_the_cells():
    data = pd.DataFrame(np.indices((6, 6)).reshape(2, -1).T, columns=["firm", "year"])
    data["y"] = (-1.0) ** (data.firm + data.year)  # Every firm and year sums to zero.
    results = PenalizedGLM.from_formula("y ~ 1", data, groups=["firm", "year"]).fit(penalty=None)
    assert_allclose(results.bse, np.sqrt(6 / 5 / 36))


def test_nested_ways_are_the_larger_and_three_are_refused():
    data = panel(0).eval("industry = firm // 4")
    nested, larger = (
        PenalizedGLM.from_formula("y ~ x", data, groups=groups).fit().bse
        for groups in (["firm", "industry"], "industry")
    )
    assert_allclose(nested, larger)
    with pytest.raises(ValueError, match="one or two ways of clustering, not 3"):
        PenalizedGLM.from_formula("y ~ x", data, groups=["firm", "year", "industry"])


def test_selection_folds_and_the_bootstrap_respect_both_ways():
    model = RIV.from_formula("y ~ z + [x1 ~ x2]", panel(1, 40, 30), groups=["firm", "year"])
    assert model.fit().selected == ["x1"]
    assert "x1" in model.fit(criterion="cv").selected
    whole = model.fit(penalty=None)
    assert "40 by 30" in str(whole.summary())
    assert_allclose(whole.bootstrap(200, progress=False).bse, whole.bse, rtol=0.25)


def test_a_negative_variance_spoils_no_test_or_interval():
    for seed in range(30):
        data = panel(seed, firms=12, shared=0.0)
        data["f"] = np.random.default_rng(seed).choice(list("abcd"), len(data))
        model = PenalizedGLM.from_formula("y ~ x + f + z", data, groups=["firm", "year"])
        results = model.fit(keep="f")
        assert results.wald_test_terms().table.pvalue.notna().all()
        assert results.get_prediction(data).conf_int().notna().all(axis=None)
