"""Checks of a described error against the data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress

import numpy as np

from mepenal.design.design import Design
from mepenal.error_size.freedom import size_left
from mepenal.error_size.size import ErrorSize
from mepenal.errors import ErrorModel
from mepenal.exceptions import DataError, IdentificationError
from mepenal.fitting.estimate import Details
from mepenal.fitting.problem import Problem
from mepenal.formula.readings import FOR_CATEGORIES
from mepenal.inputs.messages import listing
from mepenal.least_squares.moments import SampleMoments
from mepenal.least_squares.rows import Tile
from mepenal.linalg.arrays import Flags, Floats
from mepenal.linalg.dense import cholesky, orthonormalize, squared_norms
from mepenal.selection.select import MANY_COLUMNS

# Among this many mismeasured variables, chance alone can use up the variance in some direction.
_MANY_VARIABLES = 10
# Fewer rounded readings could be equal by chance.
_TOO_MANY_EQUAL = 10
# A substudy's intervals cover about 92% if it lies in so many clusters, and 80% if in two.
_FEWEST_CLUSTERS = 6
_MOST_LISTED = 5
_FIRST_ROWS = 20
_LAWS = {"normal": "normal", "laplace": "Laplace", "multivariate_laplace": "multivariate Laplace"}


def refuse_binary(errors: ErrorModel, design: Design, size: ErrorSize) -> None:
    """Refuse a classical error in a variable whose readings are all 0 or 1."""

    def others(part: Design, name: str) -> int:
        readings = [part.extra[column] for column in errors.means.get(name, ())]
        values = np.array(readings or part.mismeasured.stated[name])
        return int((np.abs(values * (values - 1)) > 0).sum())

    first = design.head.measured.take(rows=slice(_FIRST_ROWS))
    # A mean of binary readings is a share, so a few rows rule out nearly every other variable.
    suspect = ((first >= 0) & (first <= 1)).all(axis=0) & (size.params[: first.shape[1]] > 0)
    for name in [] if size.berkson else compress(size.names, suspect):
        if not design.reduce(partial(others, name=name)):
            raise DataError(
                f"{name} is always 0 or 1, so its error depends on its true value and cannot be "
                f"additive. {FOR_CATEGORIES}"
            )


def refuse_constant(errors: ErrorModel, design: Design) -> None:
    """Refuse a further reading with one value, such as a code that stands for a missing one."""

    def extremes(named: Collection[str], table: Mapping[str, Floats]) -> list[Floats]:
        present = (table[column][~np.isnan(table[column])] for column in named)
        ends = [(v.min(initial=np.inf), v.max(initial=-np.inf), len(v)) for v in present]
        return [np.transpose(ends)]  # Lists add up by joining.

    def check(part: ErrorModel) -> None:
        named = {column: name for name, own in part.readings.items() for column in own}
        if part.outside:
            found = extremes(named, part.outside)
        else:
            found = design.reduce(lambda rows: extremes(named, rows.extra))
        for column, (low, high, count) in zip(named, np.transpose(found), strict=True):
            if low.min() == high.max() and count.sum() >= _TOO_MANY_EQUAL:
                raise DataError(
                    f"{column} is {low.min():g} in every row that has it, so it says nothing of "
                    f"{named[column]}. If that stands for a missing value, make it NaN."
                )

    for part in errors.parts:
        if part.readings:
            check(part)


def refuse_curved(design: Design, method: str) -> None:
    """Refuse terms that are not linear in the mismeasured variables."""
    if design.mismeasured.nonlinear:
        raise ValueError(
            f"{method} takes a mismeasured variable alone or times exact ones, and cannot "
            f"correct {listing(design.curved_terms)}. Use SIMEX or Calibration. Or, if "
            "the error is additive after a transform, name that in errors=, as in 'np.log(x)': "
            "Replicates and Validation then transform their columns, whereas a variance or a "
            "reliability must be that of the transformed variable."
        )


def check_spread(
    regression: Problem, size: ErrorSize, sparse: bool = False, referenced: Collection[str] = ()
) -> Details:
    """Refuse an error that leaves no variance; otherwise describe it.

    With `sparse`, the model needs no fit with all the columns. The `referenced` variables have no
    error variance to describe.
    """
    design, sample, places = regression.design, regression.sample, regression.variables
    if design.mismeasured.nonlinear:
        places = sample.width + np.arange(len(size.names))
        sample = sample.extended(design.measured.take())
    error, spread = size.params[: len(places)], _variances(sample, places)
    if design.absorbed is not None:  # The reliability is that of the variable before the sweep.
        values = design.measured.take()
        values = values - np.average(values, 0, design.weights)
        spread = np.average(values**2, 0, design.weights)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = spread / (spread + error) if size.berkson else 1 - error / spread
    ratios[error == 0] = 1.0
    roles = design.mismeasured
    fitted = np.isin(roles.columns, regression.regressors)
    used = np.arange(len(places)) if roles.nonlinear else np.unique(roles.variable[fitted])
    used = used[error[used] > 0]
    if not size.berkson and len(used):
        _require_variance(size.subset(used), spread[used], "")
        if len(regression.regressors) - design.intercept <= MANY_COLUMNS * sample.room:
            exact = orthonormalize(sample.root[:, regression.exact(regression.regressors)])[0]
            left = sample.root[:, places[used]]
            left = left - exact @ (exact.T @ left)
            # The exact columns take up some of the error, which matters only if the whole fails.
            if cholesky(left.T @ left - size.subset(used).mean) is None:
                taken = size_left(regression, size, regression.regressors)
                left /= np.sqrt(taken.params[used] / error[used])
            _require_variance(size.subset(used), squared_norms(left), " given the exact columns")
            if len(used) > 1 and not (sparse and len(used) >= _MANY_VARIABLES):
                _require_joint_variance(size.subset(used), left)
    if referenced:
        sized = np.flatnonzero([name not in referenced for name in size.names])
        size, ratios = size.subset(sized), ratios[sized]
    if not len(ratios):
        return Details({"Error": "as found against the references"})
    reliability = dict(zip(size.names, ratios.tolist(), strict=True))
    return Details(_facts(size, ratios), reliability=reliability)


def _variances(sample: SampleMoments, places: Floats) -> Floats:
    squares = sample.spread[places] ** 2
    if sample.intercept:
        return squares

    def sums(tile: Tile) -> Floats:
        return tile.values.sum(axis=0) if tile.weights is None else tile.weights @ tile.values

    return squares - (sample.rows.reduce(sums, places, np.zeros(len(places))) / sample.nobs) ** 2


def _require_variance(size: ErrorSize, spread: Floats, given: str) -> None:
    error = size.params[: len(spread)]
    j = int((spread / error).argmin())
    if not spread[j] > error[j] * (1 + 1e-10):
        implied = 1 - error[j] / spread[j] if spread[j] > 0 else -np.inf
        raise IdentificationError(
            f"The error variance of {size.names[j]} ({error[j]:.4g}) is no less than its own "
            f"variance{given} ({spread[j]:.4g}), which implies a reliability of {implied:.3g}. "
            "Check the size of the error and its units; a standard deviation goes in sd=."
        )


def _require_joint_variance(size: ErrorSize, residuals: Floats) -> None:
    spread = residuals.T @ residuals
    if cholesky(spread - size.mean) is None:
        whiten = orthonormalize(residuals)[1]
        implied = 1 - np.linalg.eigvalsh(whiten.T @ size.mean @ whiten)[-1]
        raise IdentificationError(
            f"The errors leave no variance in a combination of {listing(size.names)}: given the "
            f"exact columns, its implied reliability is {implied:.3g}. Check their size, give "
            "their covariance if they are correlated, or leave out one of the variables."
            + " Among so many, chance can do that; a Gaussian CorrectedGLM can still select."
            * (len(size.names) >= _MANY_VARIABLES)
        )


def _facts(size: ErrorSize, ratios: Floats) -> dict[str, str]:
    kind = "Berkson" if size.berkson else "classical"
    source = "given" if size.influence is None and size.outside is None else "estimated"
    facts = {
        "Error": f"{kind}, {_LAWS[size.dist]}, of {source} size",
        "Error variance": describe_each(size.names, size.params[: len(ratios)]),
        "Reliability": describe_each(size.names, ratios),
    }
    if counts := sorted({each.rows for each in size.substudies.values()}):
        span = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
        facts["Size from"] = f"{span} rows measured again"
    return facts


def describe_each(names: Sequence[str], values: Floats) -> str:
    """List a figure for each variable, or their range."""
    if len(names) > _MOST_LISTED:
        return f"{values.min():.3g} to {values.max():.3g}"
    return ", ".join(f"{name} {value:.3g}" for name, value in zip(names, values, strict=True))


def refuse_local_readings(errors: ErrorModel, design: Design) -> None:
    """Apply `require_enough_clusters` to the rows with further readings of each variable."""

    def members(columns: Sequence[str], least: int, rows: Design) -> Flags:
        return np.sum([~np.isnan(rows.extra[column]) for column in columns], axis=0) >= least

    for part in errors.parts:
        for columns in () if part.outside else part.readings.values():
            require_enough_clusters(design, partial(members, columns, 2 if part.means else 1))


def require_enough_clusters(design: Design, members: Callable[[Design], Flags]) -> None:
    """Refuse a substudy that lies in so few of the clusters that they cannot give its variance."""
    if not design.n_groups:
        return
    held = design.reduce(lambda rows: np.unique(np.asarray(rows.groups)[members(rows)]).tolist())
    if 0 < (count := len(set(held))) < min(_FEWEST_CLUSTERS, design.n_groups / 2):
        raise DataError(
            f"The substudy lies in only {count} of the {design.n_groups} clusters, so clustered "
            "errors would be far too small. Give it as an outside study, with data= in Replicates "
            "or Reference."
        )
