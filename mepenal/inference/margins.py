"""Changes in a fit's mean as one column of the data changes, averaged over true values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mepenal.design.steps import jumps
from mepenal.fitting.estimate import Estimate
from mepenal.inference.contrasts import Contrasts
from mepenal.inference.scenarios import Inputs, Scenarios, Setting
from mepenal.inference.true_values import TrueLaw, UnknownLaw, require_unbiased
from mepenal.inputs.messages import listing
from mepenal.linalg.arrays import Floats
from mepenal.solvers.roots import STEP

#: An effect and its derivatives, as `Scenarios.mean` gives them, for a fit, setting and weights.
Effect = Callable[[Estimate, Setting, Any], Floats]


class Change(NamedTuple):
    """An effect, the scenarios that it compares, and the columns that it sets."""

    effect: Effect
    scenarios: Scenarios
    sets: Sequence[str] = ()


def difference(scenarios: Scenarios, name: str, value: Any, reference: Any) -> Change:
    """Return the effect of moving a column from a reference to a value."""

    def effect(fit: Estimate, setting: Setting, weights: Any) -> Floats:
        high, low = ({**setting, name: each} for each in (value, reference))
        return scenarios.mean(fit, high, weights) - scenarios.mean(fit, low, weights)

    return Change(effect, scenarios, [name])


def derivative(scenarios: Scenarios, name: str) -> Change:
    """Return the slope in a column, by central differences."""
    inputs = scenarios.inputs
    for factor in scenarios.encoder.factors.values():
        if name in factor.columns and (factor.levels or jumps(factor, inputs.design.data, name)):
            raise ValueError(
                f"{factor.name} jumps as {name} moves, so the mean has no slope in it. Use "
                f"effect({name!r}), or name the other columns in columns=."
            )
    values = inputs.values(name).astype(float)
    sd, least, most = values.std() or 1.0, values.min(), values.max()

    def effect(fit: Estimate, setting: Setting, weights: Any) -> Floats:
        at = setting.get(name, values)
        # A logarithm may end at zero, and a spline where the data do.
        step = STEP * np.clip(np.abs(at), sd / 1000, sd)
        high, low = at + step * (at != most), at - step * (at != least)
        return difference(scenarios, name, high, low).effect(fit, setting, weights / (high - low))

    return Change(effect, scenarios)


class Averager:
    """Averages effects over the rows, at true values wherever the readings would mislead.

    Parameters
    ----------
    inputs : Inputs
    fixed : mapping
        The columns that are set to one value in all the rows.
    """

    def __init__(self, inputs: Inputs, fixed: Setting) -> None:
        self.inputs, self.fixed = inputs, fixed
        self.integrated: set[str] = set()
        self._laws: dict[Any, _Integral] = {}

    def contrasts(self, effects: Sequence[Change]) -> Contrasts:
        """Average some effects."""
        averages = [self._average(*each) for each in effects]

        def function(fit: Estimate) -> tuple[Floats, Floats]:
            found = np.array([average(fit) for average in averages])
            return found[:, 0], found[:, 1 : None if found[:, -1].any() else -1]

        return Contrasts.of(self.inputs.results.estimate, function)

    def _average(
        self, effect: Effect, scenarios: Scenarios, own: Sequence[str]
    ) -> Callable[[Estimate], Floats]:
        inputs, settled = self.inputs, {*self.fixed, *own}
        noisy = tuple(c for c in inputs.noisy if c in scenarios.columns and c not in settled)
        try:
            if noisy and (scenarios.whole or not self._readings_serve(effect, noisy)):
                if noisy not in self._laws:
                    self._laws[noisy] = _Integral(inputs, noisy, self.fixed)
                self.integrated.update(noisy)
                return partial(self._laws[noisy].average, effect)
        except UnknownLaw as reason:
            raise ValueError(
                f"This effect is an average over the true values of {listing(noisy)}, and "
                f"{reason}. Give the value to take it at: atexog={{{noisy[0]!r}: ...}} in "
                "get_margeff(), or at= in effect()."
            ) from None
        return lambda fit: effect(fit, self.fixed, 1.0)

    def _readings_serve(self, effect: Effect, noisy: Sequence[str]) -> bool:
        """Whether an effect is constant in the readings, or linear so that their errors cancel."""
        inputs, fit = self.inputs, self.inputs.results.estimate.reported
        values = {name: inputs.values(name) for name in noisy}
        discrete = any(map(inputs.is_discrete, noisy))
        first = {
            name: v[0] if discrete else inputs.quantiles(name, 0.1) for name, v in values.items()
        }
        whole, end = (effect(fit, {**self.fixed, **at}, 1.0)[1:] for at in (values, first))
        if np.allclose(whole, end, rtol=1e-6, atol=0):
            return True
        if discrete or any(inputs.noisy[name][0] != name for name in noisy):
            return False
        require_unbiased(inputs.results)
        halfway = {name: (values[name] + first[name]) / 2 for name in noisy}
        bend = whole + end - 2 * effect(fit, {**self.fixed, **halfway}, 1.0)[1:]
        return bool((np.abs(bend) <= 10 * STEP * (np.abs(whole) + np.abs(end))).all())


class _Integral:
    """Integrates effects over the true values of some mismeasured columns."""

    def __init__(self, inputs: Inputs, columns: Sequence[str], fixed: Setting) -> None:
        variables = [inputs.noisy[name][0] for name in columns]
        if len(set(variables)) < len(columns) or any(map(inputs.is_discrete, columns)):
            raise UnknownLaw("they are not a continuous reading less its error")
        self.inputs, self.columns, self.fixed = inputs, columns, fixed
        self.law, self._found = TrueLaw(inputs.results, variables), dict[int, Any]()
        self._scales = []
        for name, variable in zip(columns, variables, strict=True):
            stated = inputs.design.mismeasured.stated[variable]
            order = np.argsort(stated)
            steps = np.diff(values := inputs.values(name)[order].astype(float))
            if steps.min() < 0 < steps.max():
                raise UnknownLaw(f"they do not follow from those of {variable}")
            self._scales.append(None if name == variable else (stated[order], values))

    def average(self, effect: Effect, fit: Estimate) -> Floats:
        """Return an effect's average, with derivatives that allow for the error's size."""
        if id(fit) not in self._found:
            self._found[id(fit)] = self._size(fit)
        scale, gradient = self._found[id(fit)]
        found = self._total(effect, fit, scale, self.fixed)
        if gradient is not None:
            found[1:] += self._slope(effect, fit, scale, self.fixed, found[0]) * gradient
        return found

    def _size(self, fit: Estimate) -> tuple[float, Floats | None]:
        """Return the multiple of the law's error that a fit implies, and its derivatives.

        A steeper fit means a larger error, since the outcome's covariance with the readings is
        observed. That equation gives the size under instruments, and otherwise how the two move.
        """
        from scipy.optimize import brentq

        law, design = self.law, self.inputs.design
        if not law.estimated:
            return 1.0, None
        scenarios = Scenarios(self.inputs)
        moved = [scenarios.table(self._setting(v)) for v in (law.fitted + law.residual, law.fitted)]
        signal = np.subtract(*(table.dot(fit.params[scenarios.places]) for table in moved))
        if not signal.any():
            return 1.0, None
        observed = np.average(signal * design.endog, weights=design.weights)

        def covariance(fit: Estimate, setting: Setting, weights: Any) -> Floats:
            return scenarios.mean(fit, setting, weights * signal)

        def excess(scale: float) -> float:
            return self._total(covariance, fit, scale, {})[0] - observed

        scale = 1.0
        if law.instrumented and excess(1.0) < 0:
            scale = brentq(excess, 0.0, 1.0, xtol=1e-4) if excess(0.0) > 0 else 0.0
        found = self._total(covariance, fit, scale, {})
        return scale, -found[1:] / self._slope(covariance, fit, scale, {}, found[0])

    def _slope(
        self, effect: Effect, fit: Estimate, scale: float, at: Setting, value: float
    ) -> float:
        step = -0.01 if scale > 0.5 else 0.01
        return (self._total(effect, fit, scale + step, at)[0] - value) / step

    def _total(self, effect: Effect, fit: Estimate, scale: float, at: Setting) -> Floats:
        nodes = self.law.nodes(scale)
        return np.sum(
            [effect(fit, {**at, **self._setting(v)}, share) for share, v in nodes], axis=0
        )

    def _setting(self, values: Floats) -> Setting:
        """Carry true values from the scale of their error, such as the log, to the data's."""
        return {
            name: each if scale is None else np.interp(each, *scale)
            for name, each, scale in zip(self.columns, values.T, self._scales, strict=True)
        }
