"""The generalised method of moments, for moments that the Laplace operator has modified."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.size import ErrorSize
from mepenal.estimators.known.problem import Correction
from mepenal.estimators.laplace.stencil import stencil, step_sizes
from mepenal.exceptions import DataError, EstimationError, IdentificationError
from mepenal.linalg.arrays import Floats
from mepenal.linalg.dense import cholesky, invert_upper
from mepenal.linalg.matrix import RowVectors
from mepenal.sampling.design import Sampling, weights_of
from mepenal.selection.options import Options
from mepenal.solvers.roots import differences
from mepenal.variance.equations import Equations
from mepenal.variance.sandwich import covariance
from mepenal.variance.wald import wald_pvalue

#: From parameters and regressors to the moments, one row an observation.
MomentFunction = Callable[[Floats, Floats], Floats]

_NO_ROOT = (
    "The modified moments have no solution near the uncorrected one. That is common where a mean "
    "is steep and the error large. Check the error's size, give another start, or use Calibration."
)


class Modified:
    """A moment function with the operator applied to it, on one design."""

    def __init__(self, moments: MomentFunction, design: Design, size: ErrorSize) -> None:
        self.moments, self.design = moments, design
        self.measured, self.regressors = design.measured.take(), design.exog.take()
        self.steps = step_sizes(self.measured, size)

    def __call__(self, params: Floats, size: ErrorSize | None) -> Floats:
        """Return each row's moments; as measured if `size` is None."""
        if size is None:
            return self.moments(params, self.regressors)
        terms = (weight[:, None] * self.moments(params, at) for weight, at in self._points(size))
        return sum(terms, np.zeros(1))

    def _points(self, size: ErrorSize) -> Iterator[tuple[Floats, Floats]]:
        moved, columns = self.regressors.copy("F"), self.design.mismeasured.columns
        for offset, weight in stencil(size, self.steps).items():
            values = (self.measured + offset * self.steps).T
            moved[:, columns] = self.design.mismeasured.columns_at(
                dict(zip(size.names, values, strict=True))
            )
            yield weight, moved


class GMM:
    """One estimation.

    Parameters
    ----------
    rows : Modified
    size : ErrorSize
        The error; with `joint`, the start for its estimate.
    joint : bool
        Whether the error's covariance is estimated too. Its entries then follow the parameters.
    """

    def __init__(self, rows: Modified, size: ErrorSize, joint: bool) -> None:
        self.rows, self.design, self.joint = rows, rows.design, joint
        self.size = _every_entry(size) if joint else size
        self.weights = weights_of(self.design)

    def solve(self, start: Floats, options: Options, descent: bool) -> Correction:
        """Fit from the uncorrected solution. With `descent`, the root must be a local optimum."""
        sampling = options.sampling(self.design)
        count, spread = len(start), self.rows.measured.std(axis=0)
        first = self.rows(start, None)
        wanted = count + self.joint * len(self.size.params)
        if not np.isfinite(first).all():
            raise DataError("The moments are not finite at the start. Give another in start=.")
        if first.shape[1] < wanted:
            raise IdentificationError(
                f"{first.shape[1]} moments cannot determine {wanted} parameters"
                f"{', with those of the error' * self.joint}. Give more in moments=."
            )
        params = self._minimise(lambda at: self.rows(at, None), start)
        scale = natural_scale(lambda at: self.rows(at, None), params)
        naive = differences(lambda at: self.weights @ self.rows(at, None), params, scale)
        _require_rank(naive * scale / self._spread(self.rows(params, None))[:, None])
        if self.joint:
            params = np.append(params, self.size.params)
            scale = np.append(scale, spread[self.size.first] * spread[self.size.second])
        params = self._minimise(self._equations, params, scale)
        spare = first.shape[1] - wanted
        whiten = np.diag(1 / self._spread(self._equations(params)))
        if spare and options.settings["two_step"]:
            whiten = self._efficient(params, sampling)
            params = self._minimise(self._equations, params, scale, whiten)

        scores = self._scores(params) @ whiten
        jacobian = whiten.T @ differences(
            lambda at: self.weights @ self._equations(at), params, scale
        )
        gap = self.weights @ self._equations(params) @ whiten
        if not spare and not gap @ gap < 1e-6 * self.design.nobs:
            raise EstimationError(_NO_ROOT)
        if descent and (np.linalg.eigvals(np.linalg.solve(whiten.T, jacobian)).real >= 0).any():
            raise EstimationError(_NO_ROOT)
        _require_rank(jacobian * scale)
        left, right = np.linalg.qr(jacobian)
        rows = [scores @ left]
        equations = replace(Equations.of_leading(count, rows, right), n_params=len(right))
        solution = Correction(params[:count], lambda: equations)
        if spare and options.settings["two_step"]:
            self._report_spare(solution, float(gap @ gap), spare)
        if self.joint:
            se = covariance(Equations.of_rows(rows, right), sampling.robust()).bse[count:]
            self._report_error(solution, params[count:], se, spread**2)
        return solution

    def _equations(self, params: Floats) -> Floats:
        if not self.joint:
            return self.rows(params, self.size)
        count = len(params) - len(self.size.params)
        return self.rows(params[:count], self.size.at(params[count:]))

    def _scores(self, params: Floats) -> RowVectors:
        """Return the rows' moments, with their effect through an error estimated beforehand."""
        rows = RowVectors.of(self._equations(params))
        return self.size.stack(rows, lambda size: self.weights @ self.rows(params, size))

    def _spread(self, rows: Floats) -> Floats:
        spread = np.sqrt(self.weights @ rows**2 / len(rows))
        return np.where(spread > 0, spread, 1)

    def _efficient(self, params: Floats, sampling: Sampling) -> Floats:
        """Return a square root of the inverse of the covariance of the summed moments."""
        total = sampling.meat(self._scores(params))
        factor = cholesky(total)
        if factor is None or (factor.diagonal() ** 2 < 1e-11 * total.diagonal()).any():
            raise IdentificationError(
                "The moments are collinear, or outnumber the clusters, so they have no efficient "
                "weights. Remove those that repeat others, or use two_step=False."
            )
        return invert_upper(factor)

    def _minimise(
        self, rows: Callable[[Floats], Floats], start: Floats, scale: Any = None, whiten: Any = None
    ) -> Floats:
        """Minimise the length of the summed moments, each in its own spread unless whitened."""
        from scipy.optimize import least_squares

        scale = natural_scale(rows, start) if scale is None else scale
        if whiten is None:
            first = rows(start)
            if not np.isfinite(first).all():
                raise DataError(
                    "The moments are not finite beside the readings; they must be smooth."
                )
            whiten = np.diag(1 / self._spread(first)) / np.sqrt(self.design.nobs)

        def gaps(change: Floats) -> Floats:
            return self.weights @ rows(start + scale * change) @ whiten

        def slopes(change: Floats) -> Floats:
            here = gaps(change)
            return (
                np.column_stack([gaps(change + step) - here for step in 1e-5 * np.eye(len(start))])
                / 1e-5
            )

        with np.errstate(over="ignore", invalid="ignore"):
            found = least_squares(
                gaps, np.zeros(len(start)), slopes, gtol=1e-7, xtol=1e-7, max_nfev=100
            )
        if not found.success:
            raise EstimationError(_NO_ROOT)
        return start + scale * found.x

    def _report_spare(self, solution: Correction, statistic: float, spare: int) -> None:
        pvalue = wald_pvalue(statistic, spare)
        solution.details.facts["Hansen's J"] = f"{statistic:.3g} on {spare} df, p = {pvalue:.3f}"
        solution.details.extras["j_test"] = {"statistic": statistic, "df": spare, "pvalue": pvalue}

    def _report_error(
        self, solution: Correction, entries: Floats, se: Floats, variances: Floats
    ) -> None:
        error, k, names = self.size.matrix(entries), len(variances), self.size.names
        if cholesky(error) is None or (entries[:k] >= variances).any():
            raise EstimationError(
                f"The error's estimated variance ({', '.join(f'{v:.3g}' for v in entries[:k])}) "
                "or covariance is impossible: it must be positive, and less than that of the "
                "readings. These moments say too little about it; give its size instead."
            )
        ratios = dict(zip(names, (1 - entries[:k] / variances).tolist(), strict=True))
        solution.details.extras |= {"error_cov": error, "error_se": self.size.matrix(se)}
        solution.details.reliability = ratios
        solution.details.facts |= {
            "Error": "classical, Laplace, estimated jointly",
            "Error variance": ", ".join(
                f"{n} {entries[j]:.3g} (se {se[j]:.2g})" for j, n in enumerate(names)
            ),
            "Reliability": ", ".join(f"{name} {ratio:.3g}" for name, ratio in ratios.items()),
        }


def natural_scale(function: Callable[[Floats], Floats], at: Floats) -> Floats:
    """Return for each argument the change that would move a function by about its own size."""
    here = function(at)
    here = here.reshape(len(here), -1)
    size = np.sqrt((here**2).mean(axis=0))
    size = np.where(size > 0, size, np.inf) if size.any() else np.ones_like(size)
    scale = np.where(at != 0, np.abs(at), 1.0)
    for j, unit in enumerate(np.eye(len(at))):
        first = scale[j]
        for _ in range(8):
            with np.errstate(all="ignore"):
                change = (function(at + 1e-4 * scale[j] * unit).reshape(here.shape) - here) / size
                ratio = np.nan_to_num(1e4 * np.sqrt((change**2).mean(axis=0).max()), nan=np.inf)
            scale[j] /= np.clip(ratio, 1e-4, 1e4)
            if 0.01 < ratio < 100:
                break
        else:  # It has no effect here.
            scale[j] = first
    return scale


def _require_rank(jacobian: Floats) -> None:
    singular = np.linalg.svd(jacobian, compute_uv=False)
    if not singular[-1] > 1e-6 * singular[0]:
        raise IdentificationError(
            "The moments do not determine every parameter: their derivative is singular at the "
            "solution. Add moments, remove a parameter, or give another start."
        )


def _every_entry(size: ErrorSize) -> ErrorSize:
    """Take a size as the start for an estimate, of every covariance if the law has them."""
    k = len(size.names)
    if size.dist == "laplace" or size.multipliers is not None:
        return replace(size, influence=None)
    first, second = (np.append(np.arange(k), side) for side in np.triu_indices(k, 1))
    return replace(
        size, first=first, second=second, params=size.mean[first, second], influence=None
    )
