"""The search of a path for the best value of an information criterion."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mepenal.criteria import Cp, InformationCriterion, Setting
from mepenal.exceptions import EstimationError
from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.selection.backward import NestedModels, eliminate_backward
from mepenal.selection.options import Options
from mepenal.selection.path import Candidates

# The path is first followed to this many penalised columns, before the search looks ahead.
_FIRST_STRETCH = 12


@dataclass(frozen=True)
class Choice:
    """One model, in coordinates.

    Attributes
    ----------
    support, coef : ndarray
        Its coordinates, and their values.
    level : int or None
        The position of its penalty level; None if no fit on the path was sound.
    converged : bool
        Whether it met its optimality conditions.
    values, errors : ndarray
        The criterion at the first levels and, under cross-validation, its standard error.
    separating : ndarray
        The sample's columns that run off in this model, or in one that would have beaten it.
    from_path : bool
        False if it owes nothing to the penalty, but came by elimination from all the terms.
    """

    support: Flags
    coef: Floats
    level: int | None
    converged: bool
    values: Floats
    separating: Ints
    errors: Floats | None = None
    from_path: bool = True

    @classmethod
    def at(cls, candidates: Candidates, level: int | None, values: Floats) -> Choice:
        """Take the candidate of one level, or else the fit of the free blocks."""
        tracer = candidates.tracer
        if level is None and len(tracer) and candidates.sizes.min() > candidates.most_columns:
            raise EstimationError(
                f"Every alpha gives more columns than {tracer.loss.nobs} rows can choose among. "
                "Add larger ones."
            )
        if level is None:
            support, coef, converged = tracer.blocks.free, tracer.null.coefs[0], False
            runs_off = tracer.null.runs_off[0]
        else:
            fits, row = candidates.fits, candidates.of_level[level]
            support, coef, runs_off = tracer.supports[level], fits.coefs[row], fits.runs_off[row]
            converged = bool(fits.converged[row] and tracer.fits.converged[level])
        used = support.nonzero()[0]
        separating = tracer.loss.separating(used, coef) if runs_off else used[:0]
        return cls(support, coef, level, converged, values, separating)


class Search:
    """Chooses among candidates by an information criterion with a design effect.

    The effect comes from the fit with all the columns where that is sound. Among many columns,
    with clusters and with a known error, each term has its own (see `mepenal.selection.backward`).
    The path then supplies a generous candidate, and backward elimination prunes it.
    """

    def __init__(self, candidates: Candidates, criterion: InformationCriterion, many: bool) -> None:
        self.candidates, self.criterion, self.many = candidates, criterion, many
        self.tracer, self.loss = candidates.tracer, candidates.tracer.loss
        loss, width = self.loss, self.loss.basis.width
        self.n_free, intercept = int(self.tracer.blocks.free.sum()), loss.basis.sample.intercept
        variance = 1.0
        if isinstance(criterion, Cp) and loss.profiled:
            spare = loss.nobs - width
            variance = loss.full_fit.deviances[0] / spare if spare > 0 else np.nan
        self.setting = Setting(
            loss.nobs,
            width - self.n_free,
            self.n_free - intercept,
            intercept,
            loss.profiled,
            variance,
            loss.basis.size,
        )

    def run(self, options: Options) -> Choice:
        """Choose a model.

        One large term can keep the whole default grid above the scores of the others, so the
        search goes on below it while a better model may lie there.
        """
        loss, candidates, tracer = self.loss, self.candidates, self.tracer
        n_levels, extends, nested = len(tracer.alphas), options.alphas is None, None
        effect: float | None = 1.0
        concentrated = False
        if adjusts := self.criterion.adjust and self.setting.candidates > 0:
            effect = None if self.many or loss.sampling.n_clusters else loss.design_effect
        if effect is None:
            nested = self._nested(extends)
            effect = float(nested.effects.mean()) if nested and len(nested.effects) else 1.0
        elif adjusts and candidates.refit and extends and loss.concentrated:
            # Under such curvature every penalty acts as the lasso, whose path can miss the model.
            nested, concentrated = self._full_nested(effect), True
        if options.full_path:
            candidates.finish()
        if nested is not None and candidates.refit:
            from_path = self.many or not extends or not nested.supports[-1].all()
            if not (from_path or concentrated) and (within := self._within_best(nested)):
                nested, from_path = within, True
            choice = replace(self.backward(nested, effect, extends), from_path=from_path)
        else:
            choice = self.along_path(effect, options.patience, extends)
        choice = self.flag_separation(choice, effect)
        if len(tracer.alphas) > n_levels > (choice.level or 0):
            tracer.truncate(n_levels)
        return choice

    def along_path(self, effect: float, patience: int | None, extends: bool) -> Choice:
        """Choose the best of the path's own candidates."""
        while True:
            values = self._advance(effect, patience)
            level = self.candidates.best(values)
            if not (extends and self._may_gain(level, values, effect) and self.tracer.extend()):
                return Choice.at(self.candidates, level, values)

    def backward(self, nested: NestedModels, effect: float, extends: bool) -> Choice:
        """Choose among the models of backward elimination, then try terms that they lack."""
        choice = self._best_nested(nested, effect)
        while extends and (larger := self._step_forward(choice, effect)) is not None:
            choice = larger
        return choice

    def _values(self, deviances: Any, effect: float, sizes: Any = None) -> Floats:
        sizes = self.candidates.sizes if sizes is None else sizes
        return self.criterion.value(deviances, sizes - self.setting.intercept, effect, self.setting)

    def _advance(self, effect: float, patience: int | None) -> Floats:
        """Follow the path while a better model may come, and return the criterion along it."""
        candidates, tracer = self.candidates, self.tracer
        most = self.n_free + (_FIRST_STRETCH if patience is None else patience + 2)
        if tracer.shrinkage.shape == 0 or (self.many and patience is None):
            candidates.finish()
        while True:
            candidates.advance(min(most, candidates.most_columns))
            values = self._values(candidates.deviances, effect)
            if tracer.finished or tracer.sizes[-1] > candidates.most_columns:
                return values
            if patience is None:
                hopeful = self._largest_hopeful(values, effect)
            else:
                hopeful = patience + candidates.sizes[candidates.best(values) or 0]
            if hopeful < candidates.sizes[-1]:
                return values
            most = min(max(hopeful, tracer.sizes[-1]), 2 * tracer.sizes[-1])

    def _largest_hopeful(self, values: Floats, effect: float) -> int:
        """Return the size beyond which even the fit with all columns would lose to the best."""
        sizes = np.arange(self.loss.basis.width + 1)
        floors = self._values(self.loss.full_fit.deviances[0], effect, sizes)
        return sizes[~(floors > np.fmin.reduce(values))].max(initial=0)

    def _may_gain(self, level: int | None, values: Floats, effect: float) -> bool:
        tracer = self.tracer
        if level is None or not tracer.finished or tracer.sizes[-1] >= self.candidates.most_columns:
            return False
        if self.many:
            return tracer.sizes[level] == tracer.sizes[-1]
        return self._largest_hopeful(values, effect) > tracer.sizes[-1]

    def _full_nested(self, effect: float | None = None) -> NestedModels:
        support = np.ones(self.loss.basis.width, dtype=bool)
        return eliminate_backward(
            self.loss, self.loss.full_fit, support, self.criterion, self.setting, effect
        )

    def _nested(self, extends: bool) -> NestedModels | None:
        """Order the terms of the largest sound support: all of them, where the rows allow."""
        candidates, loss, tracer = self.candidates, self.loss, self.tracer
        if not self.many and extends and loss.full_fit.converged[0]:
            return self._full_nested()
        candidates.finish()
        while (
            extends
            and len(tracer)
            and tracer.sizes[-1] < candidates.most_columns
            and tracer.extend()
        ):
            candidates.finish()
        sound = (~np.isnan(candidates.deviances)).nonzero()[0]
        if not len(sound):
            return None
        level = sound[::-1][candidates.sizes[sound][::-1].argmax()]
        support = tracer.supports[level].copy()
        support[support.nonzero()[0][candidates.most_columns :]] = False  # Ridge keeps them all.
        if candidates.refit:
            top = candidates.fits.take(candidates.of_level[level : level + 1])
        elif not (top := loss.refit(support[None])).converged[0]:
            return None
        return eliminate_backward(loss, top, support, self.criterion, self.setting)

    def _within_best(self, nested: NestedModels) -> NestedModels | None:
        """Order the terms of the path's best candidate under the least of the terms' effects."""
        best = self.along_path(float(nested.effects.min()), None, True)
        if best.level is None:
            return None
        if (same := (nested.supports == best.support).all(axis=1)).any():
            return nested.up_to(int(same.argmax()))
        row = self.candidates.of_level[best.level : best.level + 1]
        top = self.candidates.fits.take(row)
        return eliminate_backward(self.loss, top, best.support, self.criterion, self.setting)

    def _best_nested(self, nested: NestedModels, effect: float) -> Choice:
        candidates, tracer = self.candidates, self.tracer
        sizes = nested.supports.sum(axis=1) - self.setting.intercept
        totals = self.criterion.cost(sizes, self.setting) - np.append(0.0, nested.gains).cumsum()
        best = int(totals.argmin())
        support = nested.supports[best]
        # Its level is the first at which the path holds all its terms.
        while not (holds := tracer.supports[:, support].all(axis=1)).any() and not tracer.finished:
            candidates.advance(tracer.sizes[-1] + _FIRST_STRETCH if len(tracer) else support.sum())
        level = int(holds.argmax()) if holds.any() else len(tracer) - 1
        values = self._values(candidates.deviances, effect)
        return Choice(support, nested.fits.coefs[best], level, True, values, sizes[:0])

    def _step_forward(self, choice: Choice, effect: float) -> Choice | None:
        """Return a larger model, if the criterion finds one among the terms that the loss adds."""
        loss, support = self.loss, self.loss.widened(choice.support, choice.coef)
        if support is None or support.sum() > self.candidates.most_columns:
            return None
        if not (top := loss.refit(support[None])).converged[0]:
            return None
        best = self._best_nested(
            eliminate_backward(loss, top, support, self.criterion, self.setting), effect
        )
        return best if best.support.sum() > choice.support.sum() else None

    def flag_separation(self, choice: Choice, effect: float) -> Choice:
        """Add the separating columns of the best rejected model, if it would have won."""
        candidates, fits = self.candidates, self.candidates.fits
        if fits.diverging is None:
            return choice
        limits = np.where(fits.diverging, fits.deviances, np.nan)[candidates.of_level]
        limits[candidates.sizes > candidates.most_columns] = np.nan
        values = self._values(limits, max(effect, 1.0))
        level = candidates.best(values)
        sound = self._values(candidates.deviances, max(effect, 1.0))
        if level is None or values[level] >= np.fmin.reduce(sound):
            return choice
        return replace(choice, separating=Choice.at(candidates, level, values).separating)
