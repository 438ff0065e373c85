"""How much the instruments say about each mismeasured column."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mepenal.least_squares.first_stage import FirstStage, Projection, instrument_directions
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import invert, squared_norms
from mepenal.variance.covariance import Covariance
from mepenal.variance.regression import allowing_for_leverage, regression_covariances
from mepenal.variance.wald import Statistic, wald

# The rule of thumb of Staiger and Stock (1997).
_WEAK_F = 10.0
# No spread of the errors turns a classical F this large into a weak robust one; clusters may.
_PLAINLY_STRONG = 1e4


def f_statistics(stage: FirstStage, conditional: bool, classical: bool = False) -> Floats:
    """Return the F statistic of the instruments for each mismeasured column.

    It tests that their coefficients are zero, given the exact columns of the first stage. The
    conditional form (Sanderson and Windmeijer 2016) first takes out what the other mismeasured
    columns explain, and has as many fewer degrees of freedom.
    """
    statistics = np.empty(len(stage.columns))
    for index, projection in enumerate(stage.projections):
        contrasts, count = _contrasts(projection, conditional)
        statistics[projection.targets] = _walds(stage, index, contrasts, classical) / count
    return statistics


@dataclass(frozen=True)
class Strength:
    """The verdicts on a first stage, whose instruments were picked from `offered` of them."""

    stage: FirstStage
    offered: int

    @cached_property
    def conditional(self) -> Floats:
        """Each column's conditional F, allowing for the picking."""
        return self._discounted(self._conditional)

    @cached_property
    def effective(self) -> Floats:
        """The same, but for a lone column its effective F.

        It allows for the shrinking of residuals by many columns, if the sandwich has not.
        """
        stage, sampling, values = self.stage, self.stage.sample.sampling, self._conditional
        plain = not sampling.n_clusters and values[0] > _PLAINLY_STRONG
        if not plain and len(stage.columns) == 1 < len(stage.instruments):
            values = effective_f(stage)
        kept = sampling.residual_share(len(stage.exact) + len(stage.instruments))
        return self._discounted(kept * values)

    @property
    def weak(self) -> Flags:
        """Marks the columns whose estimates are imprecise and may be biased."""
        return self.conditional < _WEAK_F

    @property
    def needs_set(self) -> Flags:
        """Marks those for which Wald's intervals are not trusted."""
        return self.effective < trusted_f(len(self.stage.instruments))

    @cached_property
    def _conditional(self) -> Floats:
        return f_statistics(self.stage, conditional=True, classical=_plainly_strong(self.stage))

    def _discounted(self, values: Floats) -> Floats:
        # The largest of m chi-squared statistics is about 2 log m, even if none is relevant.
        picked = self.offered / max(len(self.stage.instruments), 1)
        return np.maximum(values - 2 * np.log(picked), 0.0) if picked > 1 else values


def trusted_f(count: int) -> float:
    """Return the F from which Wald's 95% intervals cover 92% with so many instruments.

    That is so even if the errors of the two stages are almost perfectly correlated.
    """
    return 100.0 + 10.0 * count


def _plainly_strong(stage: FirstStage) -> bool:
    """Whether no pass over the rows is needed to find the instruments strong."""
    if stage.sample.sampling.n_clusters or stage.sample.nobs <= _PLAINLY_STRONG:
        return False
    return f_statistics(stage, conditional=True, classical=True).min() > _PLAINLY_STRONG


def _contrasts(projection: Projection, conditional: bool) -> tuple[Floats, int]:
    """Return the combinations of a projection's targets that are tested, and the tests' df."""
    count, n_targets = projection.loadings.shape
    if not conditional or n_targets == 1:
        return np.eye(n_targets), count
    # Each column of this inverse is one variable less its two-stage fit on the others.
    given = invert(projection.loadings.T @ projection.loadings)
    assert given is not None  # The first stage was checked to identify them.
    return given, count - n_targets + 1


def _walds(stage: FirstStage, index: int, contrasts: Floats, classical: bool) -> Floats:
    """Return the instruments' Wald statistics for some contrasts of one projection's targets."""
    sample, projection = stage.sample, stage.projections[index]
    loadings, width = projection.loadings @ contrasts, len(projection.predictors)
    if classical or sample.sampling.model_based:
        errors = stage.residuals[:, projection.targets] @ contrasts
        return squared_norms(loadings) * sample.spare(width) / squared_norms(sample.values(errors))
    count, factor = len(loadings), sample.sampling.factor(width) / sample.nobs**2
    covs = stage.instrument_meats(index, contrasts)
    if count >= (sample.sampling.n_clusters or np.inf):
        # So few clusters determine only the average variance, as in the effective F.
        covs = (np.eye(count) * np.trace(cov) / count for cov in covs)
    return np.array([wald(own, cov) for own, cov in zip(loadings.T, covs, strict=True)]) / factor


def first_stage_covariances(stage: FirstStage) -> dict[int, tuple[Ints, Covariance]]:
    """Return, by the place of each column, its predictors and their coefficients' covariance."""
    sample, found = stage.sample, {}
    for each in stage.projections:
        directions = each.combinations(np.eye(len(each.predictors)), sample.width)
        axes = sample.unshift(directions.T)[:, each.predictors].T
        covs = regression_covariances(sample, directions, stage.residuals[:, each.targets], axes)
        for target, cov in zip(each.targets.tolist(), covs, strict=True):
            found[target] = each.predictors, cov
    return found


def f_tests(stage: FirstStage) -> tuple[list[Statistic], list[Statistic]]:
    """Return each mismeasured column's partial F test of the instruments, and conditional one."""
    sample, plain = stage.sample, _plainly_strong(stage)
    partial, conditional = ([Statistic()] * len(stage.columns) for _ in range(2))
    for index, each in enumerate(stage.projections):
        (count, n_targets), df = each.loadings.shape, sample.sampling.df(len(each.predictors))
        if sample.sampling.n_clusters and count > df:  # Their sums cannot span the instruments.
            continue
        kinds = [_contrasts(each, flag) for flag in (False, True)[:n_targets]]
        contrasts = np.hstack([own for own, _ in kinds])
        counts = [own for _, own in kinds for _ in range(n_targets)]
        walds = _walds(stage, index, contrasts, classical=False)
        tests = [Statistic.f(value, own, df) for value, own in zip(walds, counts, strict=True)]
        if not plain:
            directions = each.combinations(np.eye(len(each.predictors)), sample.width)
            errors, coefs = stage.residuals[:, each.targets] @ contrasts, each.loadings @ contrasts
            tests = allowing_for_leverage(tests, sample, directions, errors, coefs)
        for place, target in enumerate(each.targets):
            partial[target], conditional[target] = tests[place], tests[place - n_targets]
    return partial, conditional


def effective_f(stage: FirstStage) -> Floats:
    """Return the effective F of Montiel Olea and Pflueger (2013), which has no p-value.

    It is defined for a column that is alone in its first stage; others get NaN.
    """
    sample, values = stage.sample, np.full(len(stage.columns), np.nan)
    for index, each in enumerate(stage.projections):
        if len(each.targets) > 1:
            continue
        if sample.sampling.model_based:
            values[each.targets] = _walds(stage, index, np.eye(1), True) / len(each.loadings)
        else:
            parts = instrument_directions(stage, index), stage.residuals[:, each.targets]
            factor = sample.sampling.factor(len(each.predictors)) / sample.nobs**2
            noise = factor * sample.meat(parts, diagonal=True).sum()
            values[each.targets] = np.sum(each.loadings**2) / noise
    return values
