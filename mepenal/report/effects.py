"""What a fit says of each column of the data, whatever terms it enters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mepenal.exceptions import warn_of
from mepenal.fitting.estimate import Estimate
from mepenal.formula.readings import transform
from mepenal.inference.coefficients import (
    Coefficients,
    kept,
    need_converged,
    need_estimator,
    need_rows,
)
from mepenal.inference.margins import Averager, derivative, difference
from mepenal.inference.scenarios import Inputs, Scenarios
from mepenal.inference.true_values import UnknownLaw, require_unbiased
from mepenal.inputs.messages import listing

# The tables load on first use, as they need statsmodels.
if TYPE_CHECKING:
    from mepenal.report.effect_tables import Curve, MarginalEffects

_POINTS, _MOST_LEVELS = 61, 50
_AT = {"overall": "Average marginal effects", "mean": "Marginal effects at the means"}
_AT |= {"median": "Marginal effects at the medians", "zero": "Marginal effects at zero"}


class Effects(Coefficients):
    """The part of `Results` that speaks of the data's columns."""

    def get_margeff(
        self,
        at: str = "overall",
        *,
        atexog: Mapping[str, Any] | None = None,
        dummy: bool = False,
        columns: str | Sequence[str] | None = None,
    ) -> MarginalEffects:
        """Find the slope of the outcome's mean in each column, through all the terms it enters.

        A factor's levels are compared with its reference level. As in statsmodels, the standard
        errors take the rows as given.

        Parameters
        ----------
        at : {"overall", "mean", "median", "zero"}
            ``"overall"`` averages over the rows, at the true values of mismeasured columns. The
            others set each numeric column, and take each factor at its levels' shares.
        atexog : mapping, optional
            Values at which to hold some columns, by name.
        dummy : bool
            Whether a column of zeros and ones gets the change from 0 to 1, and not the slope.
        columns : str or sequence of str, optional
            The default is those selected or mismeasured, but for factors of over 50 levels.
        """
        from mepenal.report.effect_tables import MarginalEffects

        if not isinstance(at, str) or at not in _AT:
            raise ValueError(
                f"at must be one of {', '.join(map(repr, _AT))}; values go in atexog=."
            )
        need_estimator(self, "get_margeff()")
        inputs, family = self._inputs("get_margeff()"), self.model.family
        design = need_rows(self, "Marginal effects")
        if family.survival or (design.absorbed and not family.linear):
            raise ValueError("This fit's baseline is swept out, so it has no mean. Use effect().")
        if columns is None:
            columns = [c for c in _shown(inputs) if len(inputs.levels(c) or ()) <= _MOST_LEVELS]
        columns, fixed = [columns] if isinstance(columns, str) else [*columns], dict(atexog or {})
        inputs.check([*columns, *fixed])
        if not columns:
            raise ValueError("The fit holds no column to take an effect of. Use penalty=None.")
        if at != "overall":
            fixed = _typical(inputs, at, fixed)
        whole, names, effects = Scenarios(inputs, None, at != "overall"), [], []
        for name in columns:
            scenarios = Scenarios(inputs, name) if family.linear else whole
            if (levels := inputs.levels(name)) is not None:
                names += [f"{name}[T.{level}]" for level in levels[1:]]
                effects += [difference(scenarios, name, v, levels[0]) for v in levels[1:]]
            elif dummy and np.isin(inputs.values(name), (0, 1)).all():
                names.append(name)
                effects.append(difference(scenarios, name, 1, 0))
            else:
                names.append(name)
                effects.append(derivative(scenarios, name))
        averager = Averager(inputs, fixed)
        with design.threads():
            contrasts = averager.contrasts(effects)
        title = f"{_AT[at]} on {self.model.endog_names}"
        return MarginalEffects(contrasts, names, title, self._notes(averager))

    def effect(
        self,
        column: str,
        reference: Any = None,
        values: Any = None,
        at: Mapping[str, Any] | None = None,
    ) -> Curve:
        """Compare true values of a column with a reference, through all the terms it enters.

        The curve holds odds, rate, mean or hazard ratios if the family has them, and otherwise
        differences in the linear predictor.

        Parameters
        ----------
        column : str
            A column of the data.
        reference : optional
            The default is its mean, or a factor's reference level.
        values : array_like, optional
            The default spans the middle 95% of the readings, or is a factor's levels.
        at : mapping, optional
            Values for the columns that it interacts with. By default the differences, or log
            ratios, are averaged over the rows.
        """
        inputs, fixed = self._inputs("effect()"), dict(at or {})
        # Replicates of a transform, such as np.log(sbp), leave no column of the variable itself.
        name = next((k for k, v in inputs.encoder.transforms.items() if v == column), column)
        name = name if name in inputs.encoder.columns else column
        inputs.check([name, *fixed])
        if (levels := inputs.levels(name)) is not None:
            reference = levels[0] if reference is None else reference
            values = levels if values is None else np.ravel(values)
            index = pd.Index(values, dtype=object, name=column)
            points, label = [reference, *index], str(reference)
        else:
            if reference is None or values is None:
                known = self._spans if not self.model.can_fit else {name: inputs.span(name)}
                if column not in known:
                    raise ValueError(
                        f"The range of {column} is not known. Give reference= and values=."
                    )
                low, mean, high = known[column]
                reference = mean if reference is None else reference
                if values is None:
                    values = np.linspace(low, high, _POINTS)
                    values = np.union1d(values, _numbers(reference, "reference"))
            index = pd.Index(_numbers(values, "values"), name=column)
            grid = np.append(_numbers(reference, "reference").item(), index)
            label = f"{grid[0]:.4g}"
            if name != column:
                grid = transform(name, column, grid, column, pd.RangeIndex(len(grid)))
            points = grid.tolist()
        scenarios, averager = Scenarios(inputs, name), Averager(inputs, fixed)
        contrasts = averager.contrasts(
            [difference(scenarios, name, v, points[0]) for v in points[1:]]
        )
        return self._curve(contrasts, index, label, self._notes(averager))

    def grouped(self, column: str, quantiles: int | None = None, cuts: Any = None) -> Curve:
        """Estimate the table that groups of a column's true values would give.

        This refits with a natural spline in the column and all the other terms, and averages that
        curve within the groups. A corrected fit must be from `Calibration`. If nothing is
        mismeasured, the groups' indicators are fitted.

        Parameters
        ----------
        column : str
            A numeric column of the data.
        quantiles : int, optional
            The number of equal groups; by default 4.
        cuts : sequence of float, optional
            The borders between the groups, in place of quantiles.
        """
        from mepenal.inference.groups import group

        need_estimator(self, "grouped()")
        inputs, levels = self._inputs("grouped()"), None
        inputs.check([column])
        if inputs.levels(column) is not None:
            raise ValueError(f"{column} is a factor already. Use effect({column!r}).")
        if cuts is None:
            quantiles = 4 if quantiles is None else quantiles
            if not isinstance(quantiles, Integral) or not 2 <= int(quantiles) <= _MOST_LEVELS:
                raise ValueError(f"quantiles must be a number of groups from 2 to {_MOST_LEVELS}.")
            levels = np.arange(1, quantiles) / quantiles
        elif quantiles is not None:
            raise ValueError("Give quantiles= or cuts=, not both.")
        else:
            cuts = np.unique(_numbers(cuts, "cuts"))
        with inputs.design.threads():
            cuts, shares, contrasts, fit = group(inputs, column, levels, cuts)
        warn_of(fit.details.notes, stacklevel=2)
        ends, texts = [f"{cut:.4g}" for cut in cuts], _doubts(fit)
        labels = [f"up to {ends[0]}", *map(" to ".join, pairwise(ends)), f"over {ends[-1]}"]
        if inputs.design.mismeasured.names:
            texts.append(
                f"The groups are of the true {column}. Their contrasts average a smooth curve, "
                "and would blur a real step."
            )
        return self._curve(
            contrasts, pd.Index(labels, name=column), "the lowest group", texts, shares
        )

    @kept
    def _spans(self) -> dict[str, list[float]]:
        """What `effect` needs of each numeric column once the rows are gone."""
        try:
            inputs = Inputs(self)
            return {c: inputs.span(c) for c in _shown(inputs) if inputs.levels(c) is None}
        except ValueError:
            return {}  # The rows are not in memory, or the model has no linear predictor.

    def _inputs(self, purpose: str) -> Inputs:
        need_converged(self, purpose)
        return Inputs(self)

    def _notes(self, averager: Averager) -> list[str]:
        notes = _doubts(self.estimate)
        if averager.integrated:
            names = listing(sorted(averager.integrated))
            notes.append(f"Averages are over the estimated distribution of the true {names}.")
        if averager.fixed:
            held = (
                f"{k} = {v:.4g}" if isinstance(v, float) else f"{k} = {v}"
                for k, v in averager.fixed.items()
            )
            notes.append(f"Taken at {listing(list(held), 20)}.")
        return notes

    def _curve(self, contrasts: Any, index: pd.Index, *fields: Any) -> Curve:
        from mepenal.report.effect_tables import Curve

        family, outcome = self.model.family, self.model.endog_names
        scale = outcome if family.linear else f"the {family.link} of {outcome}"
        quantity = family.ratio.capitalize() if family.ratio else f"Difference in {scale}"
        return Curve(contrasts, index, family.ratio, quantity, *fields)


def _shown(inputs: Inputs) -> list[str]:
    """Return the data's columns that are selected or mismeasured."""
    support = inputs.results.estimate.support
    return inputs.behind(np.union1d(support, inputs.design.mismeasured.columns))


def _doubts(fit: Estimate) -> list[str]:
    return [note.text for note in fit.details.notes if note.category is not None]


def _typical(inputs: Inputs, at: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Set each numeric column that is not `given` to its mean, its median or zero."""
    fixed = dict(given)
    for name in inputs.behind(np.arange(inputs.encoder.width)):
        if name in fixed or inputs.levels(name) is not None:
            continue
        if name in inputs.noisy and at != "zero":
            try:
                require_unbiased(inputs.results)
                if inputs.is_discrete(name):
                    raise UnknownLaw
            except UnknownLaw:
                raise ValueError(
                    f"The readings of {name} may be biased, so their {at} is not the true one. "
                    f"Give a value in atexog={{{name!r}: ...}}."
                ) from None
        typical = {"zero": 0.0, "mean": inputs.span(name)[1], "median": inputs.quantiles(name, 0.5)}
        fixed[name] = float(typical[at])
    return fixed


def _numbers(values: Any, argument: str) -> Any:
    found = np.ravel(values)
    if found.dtype.kind not in "fiub" or not found.size or not np.isfinite(found).all():
        raise ValueError(f"{argument} must hold finite numbers, not {values!r}.")
    return found.astype(float)
