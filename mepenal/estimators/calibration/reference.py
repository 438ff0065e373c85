"""The first stage that a calibration substudy gives."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.equation import CalibrationEquation
from mepenal.error_size.occasions import MATERIAL
from mepenal.error_size.regression import Regression, exact_columns, standardised
from mepenal.error_size.size import ErrorSize
from mepenal.errors import Reference
from mepenal.estimators.calibration.mean import CalibratedMean
from mepenal.estimators.calibration.stage import Change, Part, TrueValues, symmetric
from mepenal.estimators.known.readings import Readings, centred_basis, projection
from mepenal.exceptions import DataError, IdentificationError, Note
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.matrix import RowVectors
from mepenal.linalg.table import Table
from mepenal.outcomes.families import Gaussian
from mepenal.variance.equations import Equations


class ReferenceStage(TrueValues):
    """True values that are normal about the calibration equation.

    A reference is noisy, so it never takes the place of its row's prediction. The references may
    be in other units than the readings, so the parameters are in those of the predictions.
    """

    def __init__(self, readings: Readings, reference: Reference) -> None:
        super().__init__(readings)
        problem, design = readings.problem, readings.problem.design
        exact, sampling = exact_columns(design, problem.columns), problem.whole.sampling.robust()
        if readings.exact.width > len(exact):
            design, exact = _with_all_known(readings, exact, bool(reference.outside))
        calibrate = partial(CalibrationEquation, sampling=sampling, size=readings.size)
        equation = calibrate(design, exact=exact, reference=reference)
        if problem.options.covariance:
            equation.require_strength()
        count = len(equation.sources["references"].estimate.columns)  # type: ignore[union-attr]
        direct = len(equation.own) == len(readings.values) and not equation.carries_error
        if direct and (further := readings.further_predictors(readings.columns, count)):
            if outside := reference.outside:
                given = {name: outside[name,] for name in readings.columns}
                theirs = readings.further_predictors(given, count)
                added = {(name,): values for name, values in theirs.items()}
                reference = reference.replaced(outside={**outside, **added})
            names = [*design.names, *further]
            exog = Table(design.nobs, [*design.exog.blocks, *further.values()])
            exact = np.append(exact, np.arange(design.exog.width, exog.width))
            design = replace(design, exog=exog, names=names)
            equation = calibrate(design, exact=exact, reference=reference)
        self.equation = equation
        substudy = equation.sources["references"].estimate
        assert isinstance(substudy, Regression)
        if problem.options.covariance and problem.whole.sampling.adjusts:
            substudy.allow_for_leverage()
        self.label = f"references in {count:,} {'outside ' * bool(reference.outside)}rows"
        self.label += ", carrying their error" * equation.carries_error
        if equation.shared is not None and problem.family.link == "logit" and not problem.curved:
            self.tilt = -1 if equation.shared else 1
        coef, cov = equation.law(equation.values)
        self._upper, self.basis = np.triu_indices(len(cov)), RowVectors.of(equation.columns)
        predicted = coef @ equation.columns.T
        self._unit = predicted.std(axis=1)
        self.params = self._standard(cov)
        # The equation's standard units are unweighted, and the readings' are weighted.
        self._ratio = equation.scale[equation.first :] / readings.scale
        self._move = predicted - equation.columns[:, equation.first :].T

    def parts(self, params: Floats, size: ErrorSize, fit_change: Floats) -> list[Part]:
        unit = self._unit * self._ratio
        values, vectors = np.linalg.eigh(symmetric(params, len(unit)))
        cov = vectors * values.clip(0) @ vectors.T * np.outer(unit, unit)
        move = self._move * self._ratio[:, None] + (unit * fit_change)[:, None]
        return [Part(1.0, move, cov.dot)]

    def start(self) -> Floats:
        # The naive slopes are per unit of the readings, which need not be the references'.
        problem = self.readings.problem
        return problem.naive * (np.arange(len(problem.columns)) < problem.design.intercept)

    def widest(self) -> Floats | None:
        return self._standard(self.equation.most_scatter()) if self.equation.unknown.any() else None

    def review(self, coef: Floats) -> list[Note]:
        problem, text = self.readings.problem, "Who has a reference depends on the outcome"
        if self.equation.shared is None or self.tilt:
            return [Note(f"{text}, which the calibration allows for.")] * self.equation.selective
        # The relative bias is about the share of the outcome's variance that the error hides.
        mean = CalibratedMean(self.readings, self.law(self.widest()), True)
        spread = problem.design.endog.var()
        bias = mean(Gaussian(), np.zeros(1), coef).eta_variance.mean() * (
            1 / spread if problem.family.linear else spread
        )
        text += f", and they all share one, which may bias the slopes by {bias:.0%}."
        if problem.options.covariance and bias > MATERIAL:
            raise IdentificationError(
                f"{text} Give references for other outcomes too. Only a logistic model with no "
                "nonlinear term in the readings needs none."
            )
        return [Note(text)]

    def equations(self, scores: RowVectors, jacobian: Floats, change: Change) -> Equations:
        def figures(values: dict[str, Any]) -> Floats:
            coef, cov = self.equation.law(values)
            return np.append(coef / self._unit[:, None], self._standard(cov))

        of_fits, of_params = self.effects(change, len(jacobian))
        effect = np.concatenate([*of_fits, of_params])
        by_source = [slopes @ effect for slopes in self.equation.slopes(figures)[1]]
        inside, outside = self.equation.influence(by_source)
        return replace(Equations.of_rows([scores, inside], jacobian), outside=outside)

    def _standard(self, cov: Floats) -> Floats:
        return (cov / np.outer(self._unit, self._unit))[self._upper]


def _with_all_known(readings: Readings, exact: Ints, outside: bool) -> tuple[Design, Ints]:
    """Return exact columns that also hold what has no term: modifiers, strata and an offset.

    An outside substudy has only the terms, so the rest must say next to nothing of the readings.
    """
    design, weights = readings.problem.design, readings.weights
    if not outside:
        known = Table(design.nobs, [readings.exact.take()])
        names = [f"column {j}" for j in range(known.width)]
        return replace(design, exog=known, names=names), np.arange(known.width)
    terms = centred_basis(RowVectors.of(standardised([design.exog.take(exact)])[0]), weights)
    left = (readings.values - projection(terms, readings.values, weights)) ** 2 @ weights
    left /= readings.nobs - terms.width - 1
    lost = 1 - readings.residual**2 @ weights * readings.inflation / readings.nobs / left
    if lost.max() > MATERIAL:
        raise DataError(
            f"The strata, offset or modifiers explain {lost.max():.0%} of the readings' variance. "
            "For an outside substudy to calibrate them too, write them as terms."
        )
    return design, exact
