"""The root of corrected equations that belongs to the naive fit, and its equations there."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import Correction, ErrorProblem
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.solvers.roots import Evaluation, find_root
from mepenal.variance.equations import Equations

#: The lengths of a step to try, where a shorter stride is the better remedy.
FEW_HALVINGS = 5
_TOLERANCE, _QUICK_PROGRESS = 1e-8, 0.1
_STEP = 1e-6
_SHORTEST_STRIDE = 1 / 64
_REACH, _LEAST_REACH = 0.5, 0.25


class Scores(NamedTuple):
    """Each row's equations, minus their summed derivative, and their variance under the model.

    `influence` gives each row's effect on their sum, if the rows depend on each other.
    """

    rows: RowVectors
    jacobian: Callable[[], Floats]
    variance: Callable[[], Floats] | None = None
    influence: Callable[[], Floats] | None = None


def with_differences(
    problem: ErrorProblem, rows: Callable[[Floats, Floats], RowVectors], params: Floats
) -> Scores:
    """Evaluate equations whose derivative has no closed form.

    `rows` takes each row's predictor and the parameters, of which it may use the mismeasured
    columns' slopes, and any that follow the coefficients. So a few differences serve all columns.
    """
    weights, places = problem.weights, np.eye(len(params))
    coefs, others = np.split(places, [len(problem.columns)])
    eta = problem.exog @ (coefs @ params)
    base = rows(eta, params)

    def jacobian() -> Floats:
        exog, summed = RowVectors.of(problem.exog) @ coefs, base.total(weights)
        fall = base.products(weights, exog) - rows(eta + _STEP, params).products(weights, exog)
        for direction in np.vstack([problem.span[1] @ coefs, others]):
            moved = rows(eta, params + _STEP * direction)
            fall += np.outer(summed - moved.total(weights), direction)
        return fall / _STEP

    return Scores(base, jacobian)


def solve_score(
    score: Callable[[ErrorSize, Floats], Scores],
    name: str,
    problem: ErrorProblem,
    path: tuple[Floats, Floats, Floats | None] | None = None,
    size: ErrorSize | None = None,
) -> Correction:
    """Find the root of a score, and its covariance.

    Parameters
    ----------
    score : callable
        From a size of error, and coefficients, to the equations.
    name : str
        What to call them if they have no root.
    problem : ErrorProblem
        The data.
    path : tuple, optional
        The root when there is no error, the error's part of the working columns' mean products,
        and a guess at the root or None. The default is the problem's own.
    size : ErrorSize, optional
        The error to correct, if not the whole.
    """
    size, weights = size or problem.error, problem.weights
    latest: list[Scores] = []

    def evaluate(share: float, coef: Floats) -> Evaluation:
        latest[:] = [score(size.at(share * size.params), coef)]
        return latest[0].rows.total(weights), latest[0].jacobian

    if path is None:
        guess = problem.calibrated if problem.start is None else problem.start
        path = problem.naive, problem.attenuation, guess
    naive, attenuation, start = path

    def root_at(share: float, coef: Floats, reached: float) -> Floats | None:
        left = np.eye(len(naive)) - share * attenuation
        guess = np.linalg.solve(left, coef - reached * attenuation @ coef)
        return _root_near(partial(evaluate, share), guess)

    if start is not None and (near := _root_near(partial(evaluate, 1.0), start)) is not None:
        coef = near
    else:
        coef, reached = follow_root(root_at, naive)
        if reached < 1:
            raise EstimationError(
                f"The {name} has no solution on these data: the one that starts at the naive fit "
                f"vanishes at about {reached:.0%} of the error's variance. These equations assume "
                "nothing of the true values, so that is common when the error is large for the "
                "number of rows. Check its size, fit fewer terms, or use Calibration or SIMEX."
            )
    if problem.options.covariance:  # A resample is not refused for what chance adds to it.
        _require_variance(problem, name, coef)
    rows, jacobian, variance, influence = latest[0]  # It lies within the tolerance of the root.

    def equations() -> Equations:
        own = rows if influence is None else RowVectors.of(influence())
        scores = size.stack(own, lambda other: score(other, coef).rows.total(weights))

        def expected() -> Floats:
            assert variance is not None
            meat = problem.whole.sampling.meat  # An estimated D keeps its robust share.
            return variance() + meat(scores) - meat(rows)

        return Equations.of_leading(len(problem.columns), [scores], jacobian(), expected)

    return Correction(coef, equations)


def _require_variance(problem: ErrorProblem, name: str, coef: Floats) -> None:
    """Refuse an exponential of a Laplace error that has no second moment.

    A Poisson score then seldom has a root, and the intervals round those that it has still cover.
    """
    if problem.family.link != "log" or problem.family.counts or problem.curved:
        return
    if np.isnan(problem.error.cumulant(2 * problem.loadings.slopes(coef))[0]).any():
        raise EstimationError(
            f"Twice the slope times the scale of the Laplace error exceeds 1, so the {name} has "
            "no variance and its root is biased. Use Calibration."
        )


def follow_root(
    root_at: Callable[[float, Floats, float], Floats | None], coef: Floats
) -> tuple[Floats, float]:
    """Follow a root as a share grows from 0 to 1, and return it with the share that it reached.

    Corrected equations can have several roots, and vanish at infinity. The first stride is the
    whole way, and it is halved whenever it fails. `root_at` takes the share to solve at, and the
    last root with its share.
    """
    reached, stride = 0.0, 1.0
    while reached < 1 and stride >= _SHORTEST_STRIDE:
        share = min(reached + stride, 1.0)
        if (root := root_at(share, coef, reached)) is None:
            stride = (share - reached) / 2
        else:
            coef, reached = root, share
    return coef, reached


def stable_root(
    evaluate: Callable[[Floats], Evaluation], start: Floats, nobs: float = 0, halvings: int = 20
) -> Floats | None:
    """Return a root at which the equations fall in every direction, as at a maximum.

    Given the number of rows, it is none if they barely fall, as on the way to infinity.
    """
    with np.errstate(all="ignore"):
        coef, inverse = find_root(evaluate, start, _TOLERANCE, halvings, _QUICK_PROGRESS)
    if inverse is None or (np.linalg.eigvals(inverse).real <= 0).any():
        return None
    return coef if np.abs(inverse).max(initial=0) * nobs < 1 / _TOLERANCE else None


def _root_near(evaluate: Callable[[Floats], Evaluation], guess: Floats) -> Floats | None:
    # A longer leap could land on another branch. The intercept's size is no guide to that.
    reach = _REACH * np.linalg.norm(guess[-max(len(guess) - 1, 1) :]) + _LEAST_REACH

    def within_reach(coef: Floats) -> Evaluation:
        if np.linalg.norm(coef - guess) <= reach:
            return evaluate(coef)
        return coef * np.nan, lambda: np.diag(coef * np.nan)

    return stable_root(within_reach, guess, halvings=FEW_HALVINGS)
