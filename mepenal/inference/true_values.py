"""The distribution of the true values in the rows of a fit, to average its effects over."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np

from mepenal.error_size.size import ErrorSize
from mepenal.fitting.problem import exact_offset
from mepenal.inference.coefficients import Coefficients
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats
from mepenal.sampling.design import Sampling, weights_of
from mepenal.sampling.meat import Meat

#: By the number of variables, the Gauss-Hermite nodes for each.
_NODES = {1: 7, 2: 4, 3: 3, 4: 3}
# The mixture's parameters are in standard units.
_STEP = 1e-3


class UnknownLaw(ValueError):
    """The fit does not tell how the true values are distributed."""


def require_unbiased(results: Coefficients) -> None:
    """Refuse readings whose mean need not be that of the true values."""
    model = results.model
    if not model.design.instruments.width and model.regresses_on_truth(results.options):
        raise UnknownLaw("the readings may be biased, so they do not show where those lie")


class TrueLaw:
    """Some mismeasured variables, as their regression on all that is exact plus a scatter.

    The scatter is a normal mixture for one variable with a stated error, and otherwise normal.
    Instruments do not give the error's size, so it is taken as all the scatter, to be scaled down.

    Attributes
    ----------
    fitted, residual : ndarray
        The two parts of the readings, of shape (n, k).
    error : ndarray
        Its covariance, of shape (1 or n, k, k).
    components : list of tuple
        The share, mean and covariance of each normal in the scatter of the true values.
    instrumented, estimated : bool
        Whether the error's size is unknown, and whether it is at least uncertain.
    """

    def __init__(self, results: Coefficients, names: Sequence[str]) -> None:
        model = results.model
        design = model.without_drift(model.design)
        roles, self.names, self.weights = design.mismeasured, names, weights_of(design)
        self.instrumented = self.estimated = bool(design.instruments.width)
        if self.instrumented and (model.family.linear or len(names) > 1):
            raise UnknownLaw(f"the instruments do not give the spread of {listing(names)}")
        if len(names) not in _NODES:
            raise UnknownLaw(f"they can be integrated over at most {max(_NODES)} variables")
        require_unbiased(results)
        readings = np.column_stack([roles.stated[name] for name in names])
        exact = design.exog.take(np.setdiff1d(results.estimate.reported.support, roles.columns))
        known = np.column_stack(
            [np.ones(design.nobs), exact, *roles.modifiers.values(), design.instruments.take()]
        )
        if (offset := exact_offset(design, model.family)) is not None:
            known = np.column_stack([known, offset])
        self.fitted = known @ least_squares(known, readings, self.weights)
        self.residual, self.berkson = readings - self.fitted, False
        spread = self.residual.T * self.weights @ self.residual / design.nobs
        self.error = spread[None]
        if not self.instrumented:
            size = model.measure(design).subset(np.flatnonzero(np.isin([*roles.stated], names)))
            self.error = size.matrix(size.entries.T).T
            # With no error too, the true values lie where the readings do.
            self.berkson = size.berkson or not self.error.any()
            given = size.influence is None and size.outside is None
            self.estimated = not (given or self.berkson)
        self._mean_error = np.average(self.error, 0, self.weights if self.error[1:].size else None)
        self.components = [(1.0, np.zeros(len(names)), spread - self._mean_error)]
        self._influence: Floats | None = None
        if self.berkson:
            self.fitted, self.components = readings, [(1.0, np.zeros(len(names)), self.error)]
        elif len(names) == 1 and not self.instrumented:
            self._fit_mixture(size, design.nobs / max(design.nobs - known.shape[1] + 1, 1))

    def _fit_mixture(self, size: ErrorSize, inflation: float) -> None:
        from mepenal.estimators.calibration.density import fit_mixture
        from mepenal.tweedie.bins import Bins
        from mepenal.tweedie.noise import Noise

        self._unit = float(self.residual.std())
        noise = Noise.by_row(size.variances[:, 0] / self._unit**2, size.dist, size.readings)
        bins = Bins.fine(self.residual[:, 0] / self._unit, noise, self.weights)
        fit, self._influence = fit_mixture(bins, inflation)
        self._params, self.components = fit.params, self._components(fit.params)

    def _components(self, params: Floats) -> list[tuple[float, Floats, Floats]]:
        shares, variances = np.exp(params[0]), self._unit**2 * np.exp(params[2, :, None, None])
        return list(
            zip(shares / shares.sum(), self._unit * params[1, :, None], variances, strict=True)
        )

    def variance(self, function: Callable[[TrueLaw], Floats], sampling: Sampling) -> Any:
        """Return the variance that some figures owe to the fitted mixture, by the delta method."""
        if self._influence is None:
            return 0.0
        moved, base, slopes = copy(self), function(self), []
        for step in _STEP * np.eye(self._params.size):
            moved.components = self._components(self._params + step.reshape(3, -1))
            slopes.append((function(moved) - base) / _STEP)
        meat = Meat.of_sum([self._influence.T @ slopes], sampling.weights, sampling.clusters)
        return sampling.total(meat).diagonal()

    def nodes(self, scale: float = 1.0) -> Iterator[tuple[Floats, Floats]]:
        """Yield weights and values for each row given its readings, at a multiple of the error."""
        from mepenal.tweedie.quadrature import normal_rule

        count, parts, logs = len(self.names), [], []
        for share, centre, cov in self.components:
            mean, log = self.fitted, np.zeros(len(self.fitted))
            if not self.berkson:
                cov = cov + (1 - scale) * self._mean_error
                total, gap = cov + scale * self.error, (self.residual - centre)[..., None]
                pull = (inverse := np.linalg.inv(total)) @ gap
                mean, cov = mean + centre + (cov @ pull)[..., 0], cov - cov @ inverse @ cov
                log = np.log(share) - (np.linalg.slogdet(total)[1] + (gap * pull).sum((1, 2))) / 2
            values, vectors = np.linalg.eigh(cov)
            parts.append((mean, vectors * np.sqrt(values.clip(0))[:, None]))
            logs.append(log)
        shares = np.exp(logs - np.max(logs, axis=0))
        for posterior, (mean, root) in zip(shares / shares.sum(axis=0), parts, strict=True):
            for share, node in zip(*normal_rule(_NODES[count], count), strict=True):
                yield posterior * share, mean + root @ node

    def below(self, value: Any, rows: Any) -> Floats:
        """Return the chance that one variable is below a value, given some rows' exact columns."""
        from scipy.special import ndtr

        gap, chances = value - self.fitted[rows, 0], []
        for share, centre, cov in self.components:
            variance = np.broadcast_to(cov.ravel(), len(self.fitted))[rows]
            chances.append(share * ndtr((gap - centre) / np.sqrt(variance + 1e-300)))
        return np.sum(chances, axis=0)


def least_squares(columns: Floats, targets: Floats, weights: Floats) -> Floats:
    """Return the weighted coefficients of each target; the columns may be collinear."""
    root = np.sqrt(weights)[:, None]
    lengths = np.linalg.norm(root * columns, axis=0) + 1e-300
    return np.linalg.lstsq(root * columns / lengths, root * targets, 1e-10)[0] / lengths[:, None]
