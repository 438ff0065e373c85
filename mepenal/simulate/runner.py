"""The Monte Carlo runner."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mepenal.exceptions import MepenalWarning
from mepenal.linalg.arrays import Floats
from mepenal.linalg.runtime import repeat
from mepenal.simulate.designs import design as named_design
from mepenal.simulate.draw import Draw
from mepenal.simulate.metrics import Fits

DrawFunction = Callable[[np.random.Generator], Draw]
FitFunction = Callable[[Draw], Any]
Measures = Mapping[str, Callable[[Draw, Any], float]]

# What a fit may raise on unlucky data. Anything else is a mistake in the code, and stops the run.
_FAILURES = (ValueError, ArithmeticError, RuntimeError)


class _Figures(NamedTuple):
    """Estimates, standard errors and the two limits as rows, then the user's own figures."""

    rows: Floats
    measures: list[float]


class _Replication(NamedTuple):
    names: Sequence[str]
    truth: Floats
    outcomes: list[_Figures | str]


def run(
    designs: str | Iterable[str] | Mapping[Any, str | DrawFunction],
    estimators: Mapping[str, FitFunction],
    replications: int = 1000,
    *,
    terms: Sequence[str] | str | None = None,
    measures: Measures | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Fit every estimator to many data sets from every design, and score the fits.

    All estimators see the same data. The numbers depend on `seed` alone: not on `n_jobs`, on
    joblib's backend or on which other designs are run.

    Parameters
    ----------
    designs : str, sequence of str, or mapping
        Names that `design` knows, or a mapping from labels to names or designs. A design is any
        callable that takes a `numpy.random.Generator` and returns a `Draw`.
    estimators : mapping
        From labels to callables that take a `Draw`. Each returns the coefficients, or results
        that have ``params`` and perhaps ``bse``, ``conf_int()`` and ``converged``. Coefficients
        are matched by name if the draw knows all their names, and otherwise by position.
    replications : int, default 1000
        The number of data sets from each design.
    terms : sequence of str or "all", optional
        The coefficients to describe one by one. The default is those that are not zero.
    measures : mapping, optional
        Further figures to average: callables that take the draw and what the estimator returned.
    seed : int, default 0
        The source of all the data.
    n_jobs : int, optional
        The number of joblib workers; -1 uses every core.
    progress : bool, default True
        Whether a long run shows a progress bar.

    Returns
    -------
    DataFrame
        One row a figure, with the columns ``design``, ``estimator``, ``metric``, ``term``,
        ``value``, ``mc_error`` (its standard error) and ``replications`` (how many it rests on).

    Warns
    -----
    MepenalWarning
        If fits fail, with their number and the commonest reason. A fit fails if it raises a
        `ValueError`, `ArithmeticError` or `RuntimeError`, does not converge or is not finite.
        The other metrics leave it out. The fits' own warnings are not shown.

    Notes
    -----
    Where ``term`` is ``"all"``, the metrics describe the slopes together:

    ============  ====================================================================
    ``fp``        The number of false terms kept
    ``fn``        The number of true terms missed
    ``mcc``       Matthews' correlation between kept and true
    ``pdr``       The share of the true terms that were kept
    ``fdr``       The share of the kept terms that are false; 0 for an empty model
    ``size``      The number of terms kept
    ``exact``     How often exactly the true terms were kept
    ``mse``       The sum of the squared errors
    ``coverage``  The share of true terms inside their 95% intervals; a dropped one misses
    ``failed``    The share of fits that failed
    ============  ====================================================================

    One coefficient has ``mean``, ``bias``, ``mse``, ``sd``, ``se`` (the mean standard error
    where it was kept), ``coverage`` and ``selected``.
    """
    if callable(designs):
        raise TypeError("Give the design a label: run({'label': design}, estimators).")
    if not isinstance(designs, Mapping):
        designs = {name: name for name in ([designs] if isinstance(designs, str) else designs)}
    if not designs:
        raise ValueError("There are no designs to run.")
    resolved = {label: _resolve(design) for label, design in designs.items()}
    shared: dict[str, Any] = {"measures": measures, "seed": seed, "n_jobs": n_jobs}
    scores = []
    for label, design in resolved.items():
        title = progress and str(label)
        fitted = replicate(design, estimators, replications, progress=title, **shared)
        for name, fits in fitted.items():
            if fits.failures:
                warnings.warn(
                    f"{name} failed on {fits.failures.total()} of {replications} data sets from "
                    f"{label}, which its other scores leave out. Most often: "
                    f"{fits.failures.most_common(1)[0][0]}",
                    MepenalWarning,
                    stacklevel=2,
                )
            score = fits.score(terms)
            score.insert(0, "estimator", name)
            score.insert(0, "design", pd.Series([label] * len(score)))
            scores.append(score)
    return pd.concat(scores, ignore_index=True)


def replicate(
    design: str | DrawFunction,
    estimators: Mapping[str, FitFunction],
    replications: int = 1000,
    *,
    measures: Measures | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | str = True,
) -> dict[str, Fits]:
    """Return every single fit on one design, for plots or scores of one's own.

    Parameters
    ----------
    design : str or callable
        One design.
    estimators, replications, measures, seed, n_jobs, progress
        As for `run`. Text as `progress` is the bar's title.

    Returns
    -------
    dict
        From each estimator's label to its `Fits`.
    """
    if not (isinstance(estimators, Mapping) and estimators):
        raise TypeError("Give the estimators labels: {'label': estimator}.")
    measures, title = measures or {}, "Simulating" if progress is True else progress or None
    task = partial(_replicate_once, _resolve(design), list(estimators.values()), measures)
    # Workers that are threads would otherwise leave their filters behind.
    with warnings.catch_warnings():
        done = repeat(task, replications, seed, n_jobs, title)
    return {label: _collect(done, place, measures) for place, label in enumerate(estimators)}


def _resolve(design: str | DrawFunction) -> DrawFunction:
    return design if callable(design) else named_design(design)


def _replicate_once(
    design: DrawFunction,
    estimators: list[FitFunction],
    measures: Measures,
    rng: np.random.Generator,
) -> _Replication:
    draw = design(rng)
    if not isinstance(draw, Draw):
        raise TypeError(f"A design must return a simulate.Draw, not a {type(draw).__name__}.")
    names, truth = draw.names, np.asarray(draw.params, dtype=float)
    if truth.shape != (len(names),):
        raise ValueError(
            f"The design gives {truth.size} true coefficients for {len(names)} columns, the "
            "intercept included. Correct Draw.params, or name them in Draw.labels."
        )
    with warnings.catch_warnings(action="ignore"):
        return _Replication(names, truth, [_attempt(each, draw, measures) for each in estimators])


def _attempt(estimator: FitFunction, draw: Draw, measures: Measures) -> _Figures | str:
    """Fit once, or say why that failed."""
    try:
        result = estimator(draw)
        if not getattr(result, "converged", True):
            return "The fit did not converge."
        figures = [float(measure(draw, result)) for measure in measures.values()]
    except _FAILURES as error:
        return f"{type(error).__name__}: {error}"
    rows = _read(result, draw.names)
    return _Figures(rows, figures) if np.isfinite(rows[0]).all() else "An estimate is not finite."


def _read(result: Any, names: Sequence[str]) -> Floats:
    """Put a result's estimates, standard errors and limits in the order of the truth."""
    params = getattr(result, "params", result)
    columns = _columns(params, names)
    rows = np.full((4, len(names)), np.nan)
    rows[0] = 0.0
    rows[0, columns] = np.ravel(np.asarray(params))
    if hasattr(result, "bse"):
        rows[1, columns] = np.asarray(result.bse)
    if hasattr(result, "conf_int"):
        rows[2:, columns] = np.asarray(result.conf_int()).T
    return rows


def _columns(params: Any, names: Sequence[str]) -> Sequence[int] | slice:
    if isinstance(params, pd.Series):
        places = {name: place for place, name in enumerate(names)}
        labels = params.index.tolist()
        if places.keys() >= set(labels):
            return [places[label] for label in labels]
    if params is None or np.size(params) != len(names):
        raise TypeError(
            f"An estimator must return {len(names)} coefficients, the intercept first if there is "
            f"one, or a Series named like Draw.names. This one returned {params!r}."
        )
    return slice(None)


def _collect(done: list[_Replication], place: int, measures: Measures) -> Fits:
    names = done[0].names
    outcomes = [(each.truth, each.outcomes[place]) for each in done]
    fits = [(truth, fit) for truth, fit in outcomes if isinstance(fit, _Figures)]
    rows = np.reshape([fit.rows for _, fit in fits], (len(fits), 4, len(names)))
    figures = np.reshape([fit.measures for _, fit in fits], (len(fits), len(measures)))
    return Fits(
        names=names,
        truth=np.reshape([truth for truth, _ in fits], (len(fits), len(names))),
        params=rows[:, 0],
        bse=rows[:, 1],
        lower=rows[:, 2],
        upper=rows[:, 3],
        measures=dict(zip(measures, figures.T, strict=True)),
        failures=Counter(reason for _, reason in outcomes if isinstance(reason, str)),
    )
