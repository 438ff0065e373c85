"""The bias from true values that are a curved function of the instruments.

Skewed ones are, of a second reading. The first stage's residuals are then orthogonal to the
columns, but not under the weights of the outcome's equations.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mepenal.estimators.iv_glm.equations import Stacked
from mepenal.estimators.iv_glm.iterated import row_dots
from mepenal.exceptions import Note, UnstableEstimateWarning
from mepenal.fitting.estimate import Details, Estimate
from mepenal.linalg.arrays import Floats
from mepenal.linalg.matrix import RowVectors
from mepenal.variance.equations import Equations
from mepenal.variance.wald import critical_value

_CURVED = "The first stage looks curved", "To remove it, add the instruments' squares to them."
_CURVED_OR_OFFSET = (
    "The first stage is curved, or the offset is related to its residuals",
    "If the offset is a time to an event, family='cox' has no such bias.",
)


@dataclass
class Curvature:
    """What a fit's equations would gain if their fitted values moved to the measured ones."""

    stacked: Stacked

    def bias(self, equations: Equations) -> Floats:
        """Return that gain, less as much as chance could give a mismeasured coefficient."""
        return self._gain

    def review(self, fit: Estimate) -> Details:
        """Warn if that makes up most of a mismeasured coefficient's variance."""
        problem = self.stacked.stage.problem
        if fit.cov is None or not problem.sampling.adjusts:
            return Details()
        noisy = ~problem.is_exact[fit.support]
        moves = self._turn[: noisy.sum()] @ self._gain
        biased = fit.support[noisy][2 * moves**2 > fit.cov.bse[noisy] ** 2]
        cause, remedy = _CURVED if problem.design.offset is None else _CURVED_OR_OFFSET
        text = (
            f"{cause}, which may bias {problem.listing(biased)}. The default errors allow for "
            f"that. {remedy}"
        )
        return Details(notes=[Note(text, UnstableEstimateWarning)] * bool(len(biased)))

    @cached_property
    def _turn(self) -> Floats:
        """The map from the equations to the mismeasured coefficients, and then any level."""
        stacked, equations = self.stacked, self.stacked.equations
        assert equations.axes is not None
        assert equations.bread is not None
        noisy = ~stacked.stage.problem.is_exact[stacked.basis.blocks.columns]
        rows, latent = equations.axes[noisy], stacked.method.problem
        if stacked.stage.design.offset is not None:  # For counts, the first stage lacks it.
            rows = np.vstack([rows, latent.weights @ latent.exog])
        return rows @ equations.bread

    @cached_property
    def _gain(self) -> Floats:
        stage, (_, _, by_eta, slopes, *_) = self.stacked.stage, self.stacked.linearized
        rows, turn = RowVectors.of(by_eta()), self._turn.T
        errors, sampling = row_dots(slopes, stage.residuals), stage.problem.sampling.robust()
        gain = rows.total(self.stacked.method.problem.weights * errors)[: len(turn)]
        # What the first stage fits of these rows adds up to zero, and so is no part of the noise.
        values = (rows @ np.pad(turn, [(0, rows.width - len(turn)), (0, 0)])).take()
        fitted = sum((own @ effect).take() for own, effect in stage.shares(values, 1.0, slopes))
        scores = values * errors[:, None] - fitted
        noise = sampling.meat(scores - gain @ turn / len(scores), diagonal=True)
        chance = critical_value(0.05 / len(noise), sampling.df(1)) ** 2 * noise
        return gain * np.sqrt(1 - min((chance / ((gain @ turn) ** 2 + 1e-300)).min(), 1.0))
