import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mepenal import RIV, SIMEX, Calibration, CorrectedGLM, PenalizedGLM, criteria, load
from mepenal.errors import Replicates
from mepenal.exceptions import DataError

DESIGN = {"strata": "stratum", "groups": "psu", "weights": "weight"}


def survey(seed, strata=15, size=30):
    """Two or three PSUs a stratum, numbered within it; x and y vary by PSU."""
    rng = np.random.default_rng(seed)
    pairs = np.array([(h, j) for h in range(strata) for j in range(2 + h % 2)])
    unit = np.arange(len(pairs)).repeat(size)

    def mixed():
        return 0.5 * rng.normal(size=len(pairs))[unit] + rng.normal(size=len(unit))

    x, z, idle = mixed(), mixed(), mixed()
    readings = {f"x{j}": x + 0.6 * rng.normal(size=len(x)) for j in (1, 2)}
    data = pd.DataFrame({"stratum": pairs[unit, 0], "psu": pairs[unit, 1], "z": z, "idle": idle})
    return data.assign(
        **readings,
        y=0.5 * x + 0.4 * z + mixed(),
        weight=rng.uniform(1, 3, len(x)),
        adult=(rng.random(len(x)) < 0.7) & (unit != 3),
    )


@pytest.mark.parametrize("family", ["gaussian", "quasibinomial"])
@pytest.mark.parametrize(
    "case",
    [
        "full",
        "subpopulation",
        *(f"lonely_{r}" for r in ("remove", "certainty", "adjust", "average")),
    ],
)
def test_nhanes_matches_svyglm(data_file, read_data, family, case):
    peer = json.loads(data_file("survey/reference.json").read_text())["survey"][f"{family}_{case}"]
    data, given = read_data("nhanes_bp"), peer["model"]
    if given["rows_removed_before_design"]:
        data = data[~data.eval(given["rows_removed_before_design"])]
    model = PenalizedGLM.from_formula(
        given["formula"],
        data,
        family=family.removeprefix("quasi"),
        strata="SDMVSTRA",
        groups="SDMVPSU",
        weights="wt4yr",
        subset=given["subpopulation"] and data.eval(given["subpopulation"]),
        lonely_psu=given["lonely_psu"],
    )
    default, results = (model.fit(penalty=None, cov_type=kind) for kind in (None, "cluster"))
    assert_allclose(default.bse, pd.Series(peer["se"]), 1e-6)
    assert (results.nobs, results.df_inference) == (peer["n"], peer["df_resid"])
    names = {"coef": "coef", "std_err": "se", "lower": "ci_lower", "upper": "ci_upper"}
    for ours, theirs in (names | {"pvalue": "pvalue"}).items():
        assert_allclose(results.summary_frame()[ours], pd.Series(peer[theirs]), 1e-6, 1e-12)


def test_a_lonely_psu_is_named_and_so_are_missing_strata():
    data = survey(0)
    with pytest.raises(DataError, match="one PSU was sampled in the stratum 4,"):
        PenalizedGLM.from_formula("y ~ z", data.query("stratum != 4 or psu == 0"), **DESIGN)
    with pytest.raises(DataError, match=r"only 3 clusters.*give strata="):
        PenalizedGLM.from_formula("y ~ z", data, groups="psu", weights="weight")


def test_rows_outside_the_subset_score_zero_however_they_leave():
    data = survey(1)
    fits = [
        PenalizedGLM.from_formula("y ~ z", data, subset="adult", **DESIGN),
        PenalizedGLM.from_formula("y ~ z", data.assign(y=data.y.where(data.adult)), **DESIGN),
        PenalizedGLM.from_formula("y ~ z", data.assign(weight=data.weight * data.adult), **DESIGN),
    ]
    exog, weights = np.column_stack([np.ones(len(data)), data.z]), data.weight * data.adult
    bread = np.linalg.inv(exog.T @ (exog * weights.to_numpy()[:, None]))
    residuals = weights * (data.y - exog @ bread @ exog.T @ (weights * data.y))
    totals = (
        pd.DataFrame(exog @ bread).mul(residuals, axis=0).groupby([data.stratum, data.psu]).sum()
    )
    expected = np.sqrt((totals.groupby("stratum").var() * totals.groupby("stratum").count()).sum())
    for model in fits:
        assert_allclose(model.fit(penalty=None).bse, expected)


def test_a_subset_is_checked_and_its_outside_may_be_incomplete():
    data = survey(1)
    data.loc[~data.adult, "z"] = np.nan
    model = PenalizedGLM.from_formula("y ~ z", data, subset=data.adult[::-1], missing="raise")
    assert_allclose(model.fit().params, PenalizedGLM.from_formula("y ~ z", data).fit().params)
    assert f"outside the subset: {(~data.adult).sum()}" in str(model.fit().summary())
    with pytest.raises(DataError, match="subset must be True or False"):
        PenalizedGLM.from_formula("y ~ z", data, subset="stratum")


def test_strata_without_psus_take_each_row_as_one():
    data = survey(2)
    found = PenalizedGLM.from_formula("y ~ 1", data, strata="stratum").fit(penalty=None)
    by = data.y.groupby(data.stratum)
    assert_allclose(found.bse, np.sqrt((by.var() * by.size()).sum()) / len(data))


def models(data, **rows):
    errors = Replicates({"x": ["x1", "x2"]})
    yield RIV.from_formula("y ~ z + idle + [x1 ~ x2]", data, **rows)
    yield RIV.from_formula("I(y > 0) ~ z + idle + [x1 ~ x2]", data, family="binomial", **rows)
    for kind in CorrectedGLM, Calibration, SIMEX:
        yield kind.from_formula("y ~ z + idle + x", data, errors, **rows)


@pytest.mark.parametrize("which", range(5))
def test_every_model_selects_and_its_bootstrap_agrees_with_its_errors(which, tmp_path):
    model = list(models(survey(3, strata=30, size=15), subset="adult", **DESIGN))[which]
    results = model.fit()
    assert "idle" not in results.selected
    assert "74 PSUs in 30 strata" in str(results.summary())
    results.save(tmp_path / "fit")
    assert str(load(tmp_path / "fit").summary()) == str(results.summary())
    whole = model.fit(penalty=None)
    assert_allclose(whole.bootstrap(120, progress=False).bse, whole.bse, rtol=0.25)


def test_folds_keep_psus_whole_and_share_out_the_strata():
    data = survey(4)
    results = PenalizedGLM.from_formula("y ~ z + idle", data, **DESIGN).fit(
        criterion=criteria.CV(3)
    )
    for rows in results.sampling.folds(3, None, 0):
        sizes = data.iloc[rows].groupby(["stratum", "psu"]).size()
        assert (sizes == 30).all()
        assert sizes.index.get_level_values("stratum").is_unique


def test_intervals_cover_with_more_slopes_than_degrees_of_freedom():
    held = []
    for seed in range(150):
        data = survey(seed, strata=8)
        noise = np.random.default_rng([seed, 1]).normal(size=(len(data), 14))
        rows = {role: data[name] for role, name in DESIGN.items()}
        results = PenalizedGLM(data.y, np.column_stack([data.z, noise]), **rows).fit(penalty=None)
        lower, upper = results.conf_int().loc["x1"]
        held.append(lower < 0.4 < upper)
    assert results.df_inference == 6
    assert 0.92 < np.mean(held) < 1


def test_a_column_confined_to_one_psu_gets_no_error():
    data = survey(5).eval("own = stratum == 2 and psu == 0")
    results = PenalizedGLM.from_formula("y ~ z + own", data, **DESIGN).fit(penalty=None)
    assert results.bse.index[results.bse.isna()].tolist() == ["own[T.True]"]


@pytest.mark.parametrize("rows", [DESIGN | {"subset": "adult"}, {"groups": ["stratum", "day"]}])
def test_dask_equals_memory(rows):
    data = survey(6).assign(day=lambda d: d.index % 11, stratum=lambda d: d.stratum.astype(str))
    lazy = dd.from_pandas(data, chunksize=30)  # One partition is wholly outside the subset.
    expected, found = (
        RIV.from_formula("y ~ z + idle + [x1 ~ x2]", each, **rows).fit() for each in (data, lazy)
    )
    assert_allclose(found.bse, expected.bse, rtol=1e-8)
    assert str(found.summary()) == str(expected.summary())
