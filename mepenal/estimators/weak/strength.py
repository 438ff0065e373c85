"""How much the instruments say about each mismeasured column."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mepenal.least_squares.first_stage import FirstStage, instrument_directions
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.dense import invert, squared_norms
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
        count, n_targets = projection.loadings.shape
        contrasts: Floats | None = np.eye(n_targets)
        if conditional and n_targets > 1:
            # Each column of this inverse is one variable less its two-stage fit on the others.
            contrasts = invert(projection.loadings.T @ projection.loadings)
            count -= n_targets - 1
        assert contrasts is not None  # The first stage was checked to identify them.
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
        stage, sample, values = self.stage, self.stage.sample, self._conditional
        clustered, width = sample.sampling.n_clusters, len(stage.exact) + len(stage.instruments)
        plain = not clustered and values[0] > _PLAINLY_STRONG
        if not plain and len(stage.columns) == 1 < len(stage.instruments):
            values = effective_f(stage)
        kept = min(sample.sampling.factor(width) * sample.spare(width) / sample.nobs, 1.0)
        return self._discounted(values if clustered else kept * values)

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
        sample = self.stage.sample
        if not sample.sampling.n_clusters and sample.nobs > _PLAINLY_STRONG:
            classical = f_statistics(self.stage, conditional=True, classical=True)
            if classical.min() > _PLAINLY_STRONG:  # This spares a pass over the rows.
                return classical
        return f_statistics(self.stage, conditional=True)

    def _discounted(self, values: Floats) -> Floats:
        # The largest of m chi-squared statistics is about 2 log m, even if none is relevant.
        picked = self.offered / max(len(self.stage.instruments), 1)
        return np.maximum(values - 2 * np.log(picked), 0.0) if picked > 1 else values


def trusted_f(count: int) -> float:
    """Return the F from which Wald's 95% intervals cover 92% with so many instruments.

    That is so even if the errors of the two stages are almost perfectly correlated.
    """
    return 100.0 + 10.0 * count


def _walds(stage: FirstStage, index: int, contrasts: Floats, classical: bool) -> Floats:
    """Return the instruments' Wald statistics for some contrasts of one projection's targets."""
    sample, projection = stage.sample, stage.projections[index]
    loadings = projection.loadings @ contrasts
    errors, width = stage.residuals[:, projection.targets] @ contrasts, len(projection.predictors)
    if classical or sample.sampling.model_based:
        return squared_norms(loadings) * sample.spare(width) / squared_norms(sample.values(errors))
    count, factor = len(loadings), sample.sampling.factor(width) / sample.nobs**2
    covs = stage.instrument_meats(index, contrasts)
    if count >= (sample.sampling.n_clusters or np.inf):
        # So few clusters determine only the average variance, as in the effective F.
        covs = (np.eye(count) * np.trace(cov) / count for cov in covs)
    return np.array([wald(own, cov) for own, cov in zip(loadings.T, covs, strict=True)]) / factor


def first_stage_errors(stage: FirstStage) -> Floats:
    """Return the standard errors of `stage.params`; NaN where a column is no predictor."""
    sample = stage.sample
    variances = np.full((sample.width, len(stage.columns)), np.nan)
    for projection in stage.projections:
        width = len(projection.predictors)
        directions = projection.combinations(np.eye(width), sample.width)
        # Each coefficient is the mean product of its target and one of these combinations.
        weights = directions @ sample.unshift(directions.T)[:, projection.predictors]
        for target in projection.targets:
            variances[projection.predictors, target] = _variances(stage, weights, target, width)
    return np.sqrt(variances)


def f_tests(stage: FirstStage) -> tuple[list[Statistic], list[Statistic]]:
    """Return each mismeasured column's partial F test of the instruments, and conditional one."""
    values = np.array([f_statistics(stage, conditional) for conditional in (False, True)])
    partial, conditional = ([Statistic()] * len(stage.columns) for _ in values)
    for projection in stage.projections:
        count, n_targets = projection.loadings.shape
        df, fewer = stage.sample.sampling.df(len(projection.predictors)), count - n_targets + 1
        # The clusters' sums must span the instruments.
        if not stage.sample.sampling.n_clusters or count <= df:
            for j in projection.targets:
                partial[j] = Statistic.f(values[0, j] * count, count, df)
                conditional[j] = Statistic.f(values[1, j] * fewer, fewer, df)
    return partial, conditional


def effective_f(stage: FirstStage) -> Floats:
    """Return the effective F of Montiel Olea and Pflueger (2013), which has no p-value.

    It is defined for a column that is alone in its first stage; others get NaN.
    """
    values = np.full(len(stage.columns), np.nan)
    for index, projection in enumerate(stage.projections):
        if len(projection.targets) == 1:
            (target,), width = projection.targets, len(projection.predictors)
            noise = _variances(stage, instrument_directions(stage, index), target, width)
            values[target] = np.sum(projection.loadings**2) / noise.sum()
    return values


def _variances(stage: FirstStage, combinations: Floats, target: int, n_params: int) -> Floats:
    """Return the variance of the mean product of each combination and one column's residual."""
    sample, error = stage.sample, stage.residuals[:, [target]]
    if sample.sampling.model_based:
        noise = np.sum(sample.values(error) ** 2) / sample.spare(n_params)
        return noise * squared_norms(sample.values(combinations))
    meat = sample.meat([combinations, error], diagonal=True)
    return meat * sample.sampling.factor(n_params) / sample.nobs**2
