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

_TOLERANCE, _HALVINGS, _QUICK_PROGRESS = 1e-8, 5, 0.1
_STEP = 1e-6
_SHORTEST_STRIDE = 1 / 64
_REACH, _LEAST_REACH = 0.5, 0.25


class Scores(NamedTuple):
    """Each row's equations, minus their summed derivative, and their variance under the model."""

    rows: RowVectors
    jacobian: Callable[[], Floats]
    variance: Callable[[], Floats] | None = None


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
    naive: Floats,
    attenuation: Floats,
    start: Floats | None = None,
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
    naive : ndarray
        The root when there is no error.
    attenuation : ndarray
        The error's part of the working columns' mean products.
    start : ndarray or None
        A guess at the root.
    size : ErrorSize, optional
        The error to correct, if not the whole.
    """
    size, weights = size or problem.error, problem.weights
    latest: list[Scores] = []

    def evaluate(share: float, coef: Floats) -> Evaluation:
        latest[:] = [score(size.at(share * size.params), coef)]
        return latest[0].rows.total(weights), latest[0].jacobian

    coef = _follow(evaluate, naive, attenuation, start, name)
    rows, jacobian, variance = latest[0]  # It lies within the tolerance of the root.

    def equations() -> Equations:
        scores = size.stack(rows, lambda other: score(other, coef).rows.total(weights))

        def expected() -> Floats:
            assert variance is not None
            meat = problem.whole.sampling.meat  # An estimated D keeps its robust share.
            return variance() + meat(scores) - meat(rows)

        return Equations.of_leading(len(problem.columns), [scores], jacobian(), expected)

    return Correction(coef, equations)


def _follow(
    evaluate: Callable[[float, Floats], Evaluation],
    naive: Floats,
    attenuation: Floats,
    start: Floats | None,
    name: str,
) -> Floats:
    """Follow a root from the naive fit, as the error grows from nothing to its full size.

    Corrected equations can have several roots, and vanish at infinity. The first stride is the
    whole way, from `start` or from the calibration estimate; it is halved whenever it fails.
    `evaluate` takes a share of the error's variance, and coefficients.
    """
    if start is not None and (root := _root_near(partial(evaluate, 1.0), start)) is not None:
        return root
    identity = np.eye(len(naive))
    coef, reached, stride = naive, 0.0, 1.0
    while reached < 1:
        share = min(reached + stride, 1.0)
        guess = np.linalg.solve(identity - share * attenuation, coef - reached * attenuation @ coef)
        root = _root_near(partial(evaluate, share), guess)
        if root is not None:
            coef, reached = root, share
        elif (stride := (share - reached) / 2) < _SHORTEST_STRIDE:
            raise EstimationError(
                f"The {name} has no solution on these data: the one that starts at the naive fit "
                f"vanishes at about {reached:.0%} of the error's variance. These equations assume "
                "nothing of the true values, so that is common when the error is large for the "
                "number of rows. Check its size, fit fewer terms, or use Calibration or SIMEX."
            )
    return coef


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

    return stable_root(within_reach, guess, halvings=_HALVINGS)
