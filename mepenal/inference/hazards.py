"""What follows a Cox fit: the baseline hazard, its variance, and a test of proportional hazards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mepenal.estimators.cox.baseline import Inflation
from mepenal.fitting.estimate import Estimate
from mepenal.fitting.problem import Problem
from mepenal.inference.coefficients import Coefficients
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import laid_out
from mepenal.outcomes.cox import CoxOutcome
from mepenal.sampling.design import Sampling
from mepenal.variance.covariance import Covariance
from mepenal.variance.intervals import Claim, SubstudySet

# Variances are found for this many times and strata at once.
_BATCH = 32


class Baseline(NamedTuple):
    """The cumulative hazard of each stratum, where all the covariates are zero.

    Attributes
    ----------
    strata, times : ndarray
        Those of each event, in order.
    logs : ndarray
        The log of the cumulative hazard just after it.
    ends : ndarray
        Each stratum's last time of follow-up.
    """

    strata: Ints
    times: Floats
    logs: Floats
    ends: Floats

    def slots(self, strata: Ints, times: Floats) -> Ints:
        """Return the last event in each of some strata (rows) up to each time; -1 if none."""
        distinct, ranks = np.unique(self.times, return_inverse=True)
        keys, first = self.strata * len(distinct) + ranks, strata[:, None] * len(distinct)
        reached = keys.searchsorted(first + distinct.searchsorted(times, "right"))
        return np.where(reached > keys.searchsorted(first), reached - 1, -1)


class Hazards:
    """The risk sets of one fit, with the error's factor taken out of the hazards."""

    def __init__(self, results: Coefficients, fit: Estimate) -> None:
        self.results, self.fit = results, fit
        self.design = results.model.without_drift(results.model.design)
        design, self.sampling = self.design, results.sampling.robust()
        assert design.follow_up is not None
        self.outcome = CoxOutcome.of(design.follow_up, design.endog, design.offset, design.weights)
        self.sets, self.inflation = self.outcome.sets, self._inflation()
        eta = self.outcome.predictor(design.exog.dot(fit.params)) - self.inflation.level
        self.loss, self._top = self.outcome.loss(eta), eta.max()

    @cached_property
    def baseline(self) -> Baseline:
        """The baseline hazard."""
        sets, follow_up = self.sets, self.sets.follow_up
        ends = np.zeros(follow_up.codes.max() + 1)
        np.maximum.at(ends, follow_up.codes, follow_up.exit)
        logs = np.log(self._cumulative) - self._top
        return Baseline(follow_up.codes[sets.rows], follow_up.exit[sets.rows], logs, ends)

    def claim(
        self, logs: Floats, slots: Ints, values: Floats, spread: Callable[[Floats, float], Floats]
    ) -> Claim:
        """Return what the fit says of some log cumulative hazards; see `variances`.

        `spread` lays out a figure for each slot as `logs` is, with another before the first event.
        """
        variances, df = self.variances(slots, values)
        cov = Covariance(spread(variances, 0.0), df=spread(df, np.inf))
        found = [each for each in self.fit.details.sets if isinstance(each, SubstudySet)]
        if not (found and len(self.inflation.few)):
            return Claim(logs, cov, np.empty((0, 0)))
        changes = found[0].changes
        moves = (values @ changes)[:, None] - (self._centres @ changes)[slots] + self.inflation.few
        rows = np.transpose([spread(each, 0.0) for each in np.moveaxis(moves, 2, 0)])
        return Claim(logs, cov, rows, [replace(found[0], changes=np.eye(changes.shape[1]))])

    def variances(self, slots: Ints, values: Floats) -> tuple[Floats, Floats]:
        """Return the variance of the log cumulative hazard at some slots, for rows of covariates.

        Its degrees of freedom come too. `slots` has a row for each row of `values`. The baseline's
        own noise is a sandwich, so weights, clusters and the error count in it.
        """
        fit, inflation = self.fit, self.inflation
        df = np.full(slots.shape, float(self.sampling.df(len(fit.support), False)))
        if fit.cov is None or inflation.gradient is None:
            return np.full(slots.shape, np.nan), df
        distinct, place = np.unique(slots, return_inverse=True)
        own, crossed = map(np.concatenate, zip(*self._noise(distinct), strict=True))
        if count := len(inflation.outside):
            # An outside number moves both the slopes and the error's factor. Such numbers come
            # first among the sources of equations that allow for no bias.
            own += inflation.outside @ inflation.outside
            crossed += inflation.outside @ self._equations.outside[:count] @ self._bread
        variances, centres = own[place], self._centres[distinct]
        for column, at in enumerate(place.T if values.size else ()):
            gradients = values - centres[at]
            slopes = fit.cov.of(gradients)
            each = slopes, *slopes.floors
            widest = np.max([cov.bse**2 for cov in each], axis=0)
            variances[:, column] += widest + 2 * (gradients * crossed[at]).sum(axis=1)
            # Satterthwaite's rule, as the slopes make up only a share of the variance.
            share = np.clip(widest / variances[:, column], 1e-100, 1)
            for cov in each:
                df[:, column] = np.fmin(df[:, column], cov.df / share**2)
        return variances, df

    def trends(self) -> tuple[Floats, Floats, Floats]:
        """Return the scores for slopes that change with the rank of time, in three forms.

        They are their sum, each row's share of it, and its variance under the model (Grambsch and
        Therneau 1994). Classical error shifts the events' residuals alike at all times, so these
        scores have a mean of zero at corrected coefficients too.
        """
        sets, loss, means, values = self.sets, self.loss, self._means, self._columns
        _, place = np.unique(self.baseline.times, return_inverse=True)
        masses = np.bincount(place, sets.mass)
        ranks = ((masses.cumsum() - masses / 2) / masses.sum() - 0.5)[place]
        residuals = sets.tied(values, sets.weights) / sets.mass[:, None] - means
        drift = sets.mass @ residuals / masses.sum()
        steps = ranks * loss.hazard
        scores = values * (sets.own(ranks) - loss.relative * sets.cum(steps))[:, None]
        scores += loss.relative[:, None] * sets.cum(steps[:, None] * means)
        scores -= sets.own(ranks[:, None] * (means + drift))

        def information(power: int) -> Floats:
            expected = sets.weights * loss.relative * sets.cum(ranks**power * loss.hazard)
            return (values.T * expected) @ values - (means.T * (sets.mass * ranks**power)) @ means

        crossed = information(1)
        modelled = information(2) - crossed @ np.linalg.solve(information(0), crossed)
        return (sets.mass * ranks) @ residuals, scores - self._influence @ crossed, modelled

    def _inflation(self) -> Inflation:
        fit, inflation = self.fit, self.fit.details.risk
        if inflation is None and not np.isin(self.design.mismeasured.columns, fit.support).any():
            return Inflation(fit.params, np.zeros(1), np.zeros(len(fit.support)))
        if not inflation or not np.allclose(inflation.params, fit.params, 1e-10, 0):
            raise ValueError(
                "This fit has no corrected baseline hazard. Calibration gives one unless it rakes "
                "(see representative= in Validation), and so do RIV, CorrectedGLM and SIMEX for "
                "classical error in linear terms; all of them need refit=True."
            )
        return inflation

    @cached_property
    def _cumulative(self) -> Floats:
        return self.sets.running(self.loss.hazard)

    @cached_property
    def _centre(self) -> Floats:
        return self.design.exog.take(self.fit.support).mean(axis=0)

    @cached_property
    def _columns(self) -> Floats:
        return self.design.exog.take(self.fit.support, self._centre)

    @cached_property
    def _means(self) -> Floats:
        return self.outcome.means(self.loss, self._columns)

    @cached_property
    def _centres(self) -> Floats:
        """Minus the derivative of the log baseline in the coefficients, at each event."""
        assert self.inflation.gradient is not None
        steps = self.sets.running(self.loss.hazard[:, None] * self._means)
        return steps / self._cumulative[:, None] + self._centre - self.inflation.gradient

    @cached_property
    def _equations(self) -> Any:
        """Those that the coefficients solve, which a result does not keep."""
        model, options = self.results.model, self.results.options.unpenalised(cov_type="HC0")
        estimator = model.estimator(Problem.of(self.design, options, model.family))
        return estimator.solve(self.fit.support, None).solved

    @cached_property
    def _bread(self) -> Floats:
        return np.linalg.solve(self._equations.jacobian.T, self._equations.axes.T)

    @cached_property
    def _influence(self) -> Floats:
        """Each row's unweighted influence on the coefficients."""
        if not (self.results.options.refit and len(self.fit.support)):
            return np.zeros_like(self._columns)
        nobs = self.design.nobs
        alone = Sampling(nobs, None, np.arange(nobs), nobs, "cluster")
        return laid_out(self._equations.meat(alone).by_cluster()[1]) @ self._bread

    def _noise(self, slots: Ints) -> Iterator[tuple[Floats, Floats]]:
        """Yield the variances of the log baseline given the coefficients, and their covariances."""
        sets, hazard, strata = self.sets, self.loss.hazard[:, None], self.baseline.strata
        factor = self.sampling.factor(len(self.fit.support))
        for some in np.array_split(slots, len(slots) // _BATCH + 1):
            within = (np.arange(len(strata))[:, None] <= some) & (strata[:, None] == strata[some])
            shares = within * hazard / sets.mass[:, None] / self._cumulative[some]
            rows = sets.own(shares) - self.loss.relative[:, None] * sets.cum(hazard * shares)
            if self.inflation.influence is not None:
                rows += self.inflation.influence[:, None]
            joint = factor * self.sampling.meat(np.hstack([rows, self._influence]))
            yield joint.diagonal()[: len(some)], joint[: len(some), len(some) :]
