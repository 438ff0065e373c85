"""One result from fits to multiply imputed data."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mepenal.exceptions import EstimationError
from mepenal.fitting.estimate import Estimate, Limit
from mepenal.fitting.structural import Structural
from mepenal.inference.coefficients import need_estimator, need_one_fit
from mepenal.inputs.messages import listing
from mepenal.least_squares.absorbed import Absorbed
from mepenal.report.results import Results
from mepenal.report.storage import SavedModel
from mepenal.report.summary import Description
from mepenal.selection.options import Options
from mepenal.variance.pooled import PooledCovariance, PooledSets

# The lines of the summary on which all the fits must agree.
_SHARED = ("Outcome", "Family", "Instruments", "Weights", "Offset")
# What a result keeps that differs between imputations, and that Rubin's rules do not combine.
_OF_ONE_FIT = ("statistics", "first_stage_f", "baseline")


def pool(fits: Iterable[Results] | Mapping[Any, Results]) -> Results:
    """Combine fits of one model to multiply imputed data, by Rubin's rules.

    If the fits selected different terms, each is refitted with every term that any selected.
    Intervals allow for the selection, and for weak instruments, as each fit's do. The degrees of
    freedom are those of Barnard and Rubin (1999).

    Parameters
    ----------
    fits : iterable or mapping of Results
        One for each completed data set, with the same formula and options.

    Returns
    -------
    Results
        With a summary, tests and predictions for new data. Like a loaded result it holds no rows.
        ``estimate.extras["missing_information"]`` has each coefficient's fraction of that.

    Examples
    --------
    >>> import mepenal
    >>> data = mepenal.datasets.load_diabetes()
    >>> draws = [data.hdl.dropna().sample(403, replace=True, random_state=m) for m in range(5)]
    >>> filled = [data.fillna({"hdl": hdl.set_axis(data.index)}) for hdl in draws]
    >>> fits = [mepenal.PenalizedGLM.from_formula("sbp ~ age + hdl", d).fit() for d in filled]
    >>> mepenal.pool(fits).selected
    ['age']
    """
    fits = _on_common_terms(_checked(list(fits.values() if isinstance(fits, Mapping) else fits)))
    first, estimates = fits[0], [fit.estimate for fit in fits]
    estimate = _pooled(estimates, first.df_resid)
    if any(each.reference is not None for each in estimates):
        estimate.reference = _pooled([each.reported for each in estimates], first.df_resid)
    names = first.model.exog_names
    missing = _missing_information(estimate, names)
    estimate.details.extras["missing_information"] = missing
    models = list(map(SavedModel.of, fits))
    model = replace(
        models[0],
        design=replace(models[0].design, absorbed=_pooled_effects(models)),
        kept={key: value for key, value in models[0].kept.items() if key not in _OF_ONE_FIT},
        description=_describe([each.description for each in models], names, missing),
        given=(models[0].given[0], _describe([each.given[1] for each in models], names, missing)),
    )
    return Results(model, Options(cov_type=first.cov_type), estimate)


def _checked(fits: list[Results]) -> list[Results]:
    if len(fits) < 2 or not all(isinstance(fit, Results) for fit in fits):
        raise TypeError("pool takes a list of results, one for each of two or more imputations.")
    for number, fit in enumerate(fits, 1):
        need_one_fit(fit, "pool()")
        if fit.estimate.cov is None or fit.estimate.reported.cov is None:
            raise EstimationError(f"Fit {number} has no standard errors; its summary says why.")
        if ["Estimates", "penalised"] in fit.description.facts:
            raise ValueError("Rubin's rules do not hold for penalised estimates. Use refit=True.")
        for what, own in _model_of(fit).items():
            if own != _model_of(fits[0])[what]:
                raise ValueError(
                    f"Fits 1 and {number} differ in their {what}, so cannot be pooled."
                )
    return fits


def _model_of(fit: Results) -> dict[str, Any]:
    model, design, knots = fit.model, fit.model.design, fit.estimate.details.knots
    facts = dict(fit.description.facts)
    return {
        "model": fit.description.model,
        **{label.lower(): facts.get(label) for label in _SHARED},
        "correction": repr(getattr(model, "errors", None)),
        "settings": {k: v for k, v in fit.options.settings.items() if np.isscalar(v)},
        "absorbed effects": design.absorbed and list(design.absorbed.names),
        "columns": model.exog_names,
        "kind of standard errors": (fit.cov_type, fit.n_groups is None),
        # Columns of the same name would mean different things.
        "knots, levels or centres (give them in the formula)": design.encoder.to_json(),
        "points of the curve": knots and knots.values.tolist(),
    }


def _on_common_terms(fits: list[Results]) -> list[Results]:
    """Refit with every term that some fit has, until double selection too gives one set."""
    if len({fit.estimate.support.tobytes() for fit in fits}) > 1:
        for fit in fits:
            need_estimator(fit, "Pooling fits that selected different terms")
        columns = np.concatenate([fit.estimate.support for fit in fits])
        terms = fits[0].model.design.terms.holding(columns, parents=False)
        with warnings.catch_warnings(action="ignore"):  # The fits gave them; the summary has them.
            fits = _checked([fit.model.run(fit.options.with_terms(terms)) for fit in fits])
    if len(uneven := _not_in_all([fit.estimate for fit in fits])):
        names = listing(fits[0].model.exog_names[column] for column in uneven)
        raise EstimationError(f"Some imputations give no estimate for {names}. Merge rare levels.")
    return fits


def _not_in_all(estimates: Sequence[Estimate]) -> np.ndarray:
    counts = np.bincount(np.concatenate([each.support for each in estimates]))
    return np.flatnonzero((counts > 0) & (counts < len(estimates)))


def _pooled(estimates: Sequence[Estimate], df_resid: int) -> Estimate:
    """Pool the columns that all the fits have, which under double selection may not be all."""
    support = np.setdiff1d(estimates[0].support, _not_in_all(estimates))
    params, within = np.zeros((len(estimates), len(estimates[0].params))), []
    for row, each in zip(params, estimates, strict=True):
        assert each.cov is not None
        row[:] = np.where(np.isnan(each.params), np.nan, 0.0)  # As separation leaves them.
        row[support] = each.params[support]
        within.append(each.cov.take(each.support.searchsorted(support)))
    mean = params.mean(axis=0)
    cov = PooledCovariance.combine((params - mean)[:, support].T, within, df_resid)
    pooled = Estimate(mean, support, cov, separate=any(each.separate for each in estimates))
    pooled.details.knots = estimates[0].details.knots
    if limits := [each.limit.directions for each in estimates if each.limit is not None]:
        finite = np.mean([each.finite.params for each in estimates], axis=0)
        pooled.limit = Limit(finite, np.concatenate(limits))
    if all(parts := [each.details.structural for each in estimates]):
        offsets, shares, covs = zip(*parts, strict=True)
        scales = np.log([own.shares @ own.offsets**2 for own in parts]) / 2
        moves = np.vstack([(params - mean)[:, support].T, scales - scales.mean()])
        joint = PooledCovariance.combine(moves, covs, df_resid) if all(covs) else None
        pooled.details.structural = Structural(
            np.concatenate(offsets), np.concatenate(shares) / len(parts), joint
        )
    uneven = any(len(each.support) > len(support) for each in estimates)
    if any(each.details.sets for each in estimates) or any(each.floors for each in within):
        if uneven:
            raise EstimationError(
                "Double selection chose other controls in each imputation, and their robust "
                "intervals cannot be pooled. Fit fewer terms."
            )
        members = [[one.fields() for one in each.details.sets] for each in estimates]
        pooled.details.sets = [PooledSets(members)]
    maps = [
        each.comparable[np.ix_(*[each.support.searchsorted(support)] * 2)]
        for each in estimates
        if each.comparable is not None
    ]
    return replace(pooled, comparable=np.mean(maps, axis=0)) if maps else pooled


def _pooled_effects(models: Sequence[SavedModel]) -> Absorbed | None:
    """Average any absorbed effects; a level that some imputation lacks gets none."""
    each: list[Any] = [model.design.absorbed for model in models]
    if each[0] is None:
        return None
    effects = [
        np.mean([pd.Series(own.effects[j], own.levels[j]).reindex(levels) for own in each], axis=0)
        for j, levels in enumerate(each[0].levels)
    ]
    return replace(each[0], effects=effects)


def _missing_information(estimate: Estimate, names: Sequence[str]) -> pd.Series:
    cov = estimate.reported.cov
    assert isinstance(cov, PooledCovariance)
    share = cov.between / cov.bse**2
    index = [names[column] for column in estimate.reported.support]
    return pd.Series(share + (1 - share) * 2 / (cov.df + 3), index)


def _describe(each: Sequence[Description], names: Sequence[str], missing: pd.Series) -> Description:
    """Keep what all the summaries say, and every doubt that any has."""
    first = each[0]
    facts = [
        fact
        for fact in first.facts
        if fact[0] != "Terms" and all(fact in other.facts for other in each)
    ]
    if first.penalty != "none":
        penalty = [["Penalty", f"{first.penalty}; a term is kept if any imputation selected it"]]
        facts = [fact for fact in facts if fact[0] != "Penalty"] + penalty
    facts.append(["Imputations", f"{len(each)}, pooled by Rubin's rules"])
    facts.append(["Missing information", f"at most {missing.max():.0%}, for {missing.idxmax()}"])
    doubts: dict[str, str] = {}
    for m, own in enumerate(each, 1):
        for text in own.doubts:  # Of those that differ only in their figures, the first serves.
            doubts.setdefault(re.sub(r"[-\d.]+", "", text), f"Imputation {m}: {text}")
    remarks = [text for text in first.remarks if all(text in other.remarks for other in each)]
    shown = [column for column in first.dropped if names[column] in missing]
    return Description(first.model, first.penalty, facts, [], [*doubts.values()], remarks, shown)
