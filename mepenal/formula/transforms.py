"""The functions of a formula that learn from the data, with patsy's arguments and values.

Each takes first a dictionary. If it is empty, the function fills it with plain numbers learnt
from these rows; otherwise it uses what is there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mepenal.inputs import messages as limits
from mepenal.linalg.arrays import Floats

State = dict[str, Any]


def center(state: State, x: Any) -> Floats:
    """Subtract the mean."""
    return standardize(state, x, rescale=False)


def standardize(
    state: State, x: Any, center: bool = True, rescale: bool = True, ddof: int = 0
) -> Floats:
    """Subtract the mean and divide by the standard deviation."""
    x = np.asarray(x, dtype=float)
    if not state:
        _check_finite(x)
        state["mean"] = x.mean(axis=0).tolist() if center else 0.0
        state["sd"] = x.std(axis=0, ddof=ddof).tolist() if rescale else 1.0
    return (x - state["mean"]) / state["sd"]


def bs(
    state: State,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Floats:
    """Return a B-spline basis. Past the bounds, its outermost polynomials go on."""
    from scipy.interpolate import BSpline

    x = _vector(x)
    _check_width(degree)
    if not state:
        count = None if df is None else df - degree - include_intercept
        state["knots"] = _knots(x, x, count, knots, lower_bound, upper_bound)
    lower, *inner, upper = state["knots"]
    padded = np.array([lower] * (degree + 1) + inner + [upper] * (degree + 1))
    size = len(padded) - degree - 1
    # Knots tied with a bound leave empty intervals there, from which nothing can be extended.
    first, last = inner.count(lower), size - inner.count(upper)
    spline = BSpline(padded[first : last + degree + 1], np.eye(size)[first:last], degree)
    return spline(x)[:, 0 if include_intercept else 1 :]


def _cubic(
    cyclic: bool,
    state: State,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> Floats:
    """Return the natural or cyclic cubic splines that are 1 at one knot and 0 at the others."""
    from scipy.interpolate import CubicSpline

    x = _vector(x)
    if not state:
        lost = 0 if constraints is None else len(np.atleast_2d(constraints))
        count = None if df is None else df - 2 + lost + cyclic
        lower = -np.inf if lower_bound is None else lower_bound
        upper = np.inf if upper_bound is None else upper_bound
        distinct = np.unique(x[(lower <= x) & (x <= upper)])
        state["knots"] = _knots(x, distinct, count, knots, lower_bound, upper_bound)
    points = np.unique(state["knots"])
    if cyclic:
        import patsy

        basis = patsy.cc(x, knots=points[1:-1], lower_bound=points[0], upper_bound=points[-1])
    else:
        # patsy's cr gives the same in four times as long, and SIMEX evaluates it many times.
        spline = CubicSpline(points, np.eye(len(points)), bc_type="natural")
        inside = x.clip(points[0], points[-1])
        basis, beyond = spline(inside), x != inside
        basis[beyond] += spline(inside[beyond], nu=1) * (x - inside)[beyond, None]
    return basis if constraints is None else te(state, basis, constraints=constraints)


def te(state: State, *bases: Any, constraints: Any = None) -> Floats:
    """Return the tensor product of bases."""
    import patsy

    bases = tuple(np.asarray(basis, dtype=float) for basis in bases)
    _check_width(np.prod([basis.shape[1:] or (1,) for basis in bases], dtype=float))
    if isinstance(constraints, str) and constraints == "center":
        if "means" not in state:
            state["means"] = patsy.te(*bases).mean(axis=0).tolist()
        constraints = state["means"]
    return patsy.te(*bases, constraints=constraints)


def _knots(x: Floats, spread: Floats, count: Any, inner: Any, lower: Any, upper: Any) -> Any:
    """Return the bounds, with the given knots or `count` quantiles of `spread` between them."""
    _check_finite(x)
    if inner is None and count is None:
        raise ValueError("a spline needs df or knots")
    if count is not None and count < 0:
        raise ValueError(f"df is too small by {-count}")
    _check_width(count if inner is None else len(inner))
    if inner is None:
        inner = np.quantile(spread, np.linspace(0, 1, count + 2)[1:-1])
    elif count not in (None, len(inner)):
        raise ValueError(f"this df needs {count} knots, not {len(inner)}")
    lower, upper = x.min() if lower is None else lower, x.max() if upper is None else upper
    knots = np.array([lower, *sorted(inner), upper], dtype=float)
    if not (lower < upper and (np.diff(knots) >= 0).all()):
        raise ValueError(f"the knots must lie between two bounds, here {lower:g} and {upper:g}")
    return knots.tolist()


def _vector(x: Any) -> Floats:
    return np.asarray(x, dtype=float).reshape(len(x))


def _check_width(width: float) -> None:
    if width > limits.MAX_SPLINE_COLUMNS:
        raise ValueError(f"a spline is limited to {limits.MAX_SPLINE_COLUMNS} knots or columns")


class NotFinite(Exception):
    """A transform met NaN or inf, which would spread from the row at `position` to all."""

    def __init__(self, position: int) -> None:
        self.position = position


def _check_finite(x: Floats) -> None:
    if not (finite := np.isfinite(x)).all():
        raise NotFinite(int(np.argwhere(~finite)[0, 0]))


TRANSFORMS: dict[str, Callable[..., Floats]] = {
    "center": center,
    "standardize": standardize,
    "scale": standardize,
    "bs": bs,
    "cr": partial(_cubic, False),
    "cc": partial(_cubic, True),
    "te": te,
}
