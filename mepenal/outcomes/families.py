"""Outcome distributions, as functions of the linear predictor that never overflow."""

from typing import Any, NamedTuple

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.elementary import LARGEST_EXPONENT, capped_exp, positive_log

_LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


class RowLoss(NamedTuple):
    """Each row's loss, and its derivatives in the linear predictor.

    Attributes
    ----------
    value : ndarray
        Half the deviance, up to a term in the outcome alone.
    score : ndarray
        Minus the first derivative.
    curvature : ndarray
        The second derivative.
    """

    value: Floats
    score: Floats
    curvature: Floats


class Family:
    """A distribution with its link.

    Attributes
    ----------
    name, link : str
        As the summary prints them.
    ratio : str or None
        What an exponentiated coefficient is called, where that has a meaning.
    has_dispersion : bool
        Whether the variance has a free scale.
    linear, binary, counts : bool
        Whether the loss is least squares, the outcome is 0 or 1, or it is a count.
    survival : bool
        Whether the outcome is a time to an event. A baseline hazard then replaces the intercept.
    canonical : bool
        Whether the score is the outcome less its mean.
    """

    name: str
    link: str
    ratio: str | None = None
    has_dispersion = linear = binary = counts = survival = canonical = False

    def mean(self, eta: Floats) -> Floats:
        """Return the mean at a linear predictor."""
        raise NotImplementedError

    def slope(self, eta: Floats) -> Floats:
        """Return the derivative of the mean."""
        raise NotImplementedError

    def variance(self, mean: Floats) -> Floats:
        """Return the variance at a mean, up to the dispersion."""
        raise NotImplementedError

    def predictor(self, mean: Any) -> Any:
        """Return the linear predictor at a mean."""
        raise NotImplementedError

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        """Return each row's loss and its derivatives."""
        raise NotImplementedError

    def information(self, eta: Floats) -> Floats:
        """Return the expected curvature of each row's loss."""
        return self.loss(self.mean(eta), eta).curvature

    def least_loss(self, y: Floats) -> Floats:
        """Return each row's loss at a perfect fit."""
        return np.zeros_like(y)

    def rows(self, index: Ints) -> Family:
        """Return the family for some of the rows, should it differ from row to row."""
        return self


class Gaussian(Family):
    """Normal outcomes with the identity link."""

    name, link = "gaussian", "identity"
    has_dispersion = linear = canonical = True

    def mean(self, eta: Floats) -> Floats:
        return eta

    def slope(self, eta: Floats) -> Floats:
        return np.ones_like(eta)

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def predictor(self, mean: Any) -> Any:
        return mean

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        residual = y - eta
        return RowLoss(residual**2 / 2, residual, np.ones_like(eta))


class Binomial(Family):
    """Binary outcomes."""

    name, binary = "binomial", True

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)


class Logit(Binomial):
    """Binary outcomes with the logit link."""

    link, ratio, canonical = "logit", "odds ratio", True

    def mean(self, eta: Floats) -> Floats:
        return 1 / (1 + capped_exp(-eta))

    def slope(self, eta: Floats) -> Floats:
        odds = np.exp(-np.abs(eta))
        return odds / (1 + odds) ** 2

    def predictor(self, mean: Any) -> Any:
        return np.log(mean / (1 - mean))

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        # In place, as fresh memory costs more than the arithmetic.
        mean = capped_exp(eta)
        total = 1 + mean
        mean /= total
        value = y * np.minimum(eta, LARGEST_EXPONENT)
        value *= -1
        value += positive_log(total)
        return RowLoss(value, y - mean, mean / total)


class Probit(Binomial):
    """Binary outcomes with the probit link."""

    link = "probit"

    def mean(self, eta: Floats) -> Floats:
        from scipy.special import ndtr

        return ndtr(eta)

    def slope(self, eta: Floats) -> Floats:
        return np.exp(-(eta**2) / 2 - _LOG_ROOT_TWO_PI)

    def predictor(self, mean: Any) -> Any:
        from scipy.special import ndtri

        return ndtri(mean)

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        sign = 2 * y - 1
        margin = sign * eta
        log_probability, hazard = _normal_tail(margin)
        return RowLoss(-log_probability, sign * hazard, hazard * (hazard + margin))

    def information(self, eta: Floats) -> Floats:
        return _normal_tail(eta)[1] * _normal_tail(-eta)[1]


class LogLink(Family):
    """Positive means with the log link."""

    link = "log"

    def mean(self, eta: Floats) -> Floats:
        return capped_exp(eta)

    def slope(self, eta: Floats) -> Floats:
        return capped_exp(eta)

    def predictor(self, mean: Any) -> Any:
        return np.log(mean)

    def least_loss(self, y: Floats) -> Floats:
        return self.loss(y, np.log(np.maximum(y, 1e-100))).value


class Poisson(LogLink):
    """Counts."""

    name, ratio = "poisson", "rate ratio"
    counts = canonical = True

    def variance(self, mean: Floats) -> Floats:
        return mean

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        mean = capped_exp(eta)
        return RowLoss(mean - y * eta, y - mean, mean)


class Gamma(LogLink):
    """Positive outcomes whose spread is proportional to their mean."""

    name, ratio, has_dispersion = "gamma", "mean ratio", True

    def variance(self, mean: Floats) -> Floats:
        return mean**2

    def loss(self, y: Floats, eta: Floats) -> RowLoss:
        relative = y * capped_exp(-eta)
        return RowLoss(relative + eta, relative - 1, relative)


class Cox(LogLink):
    """Times to an event, under proportional hazards. The mean is the relative hazard.

    The loss depends on the risk sets, which `mepenal.outcomes.cox` supplies.
    """

    name, ratio, survival = "cox", "hazard ratio", True


_FAMILIES = (Gaussian(), Logit(), Probit(), Poisson(), Gamma(), Cox())


def get_family(family: Any, link: str | None = None) -> Family:
    """Find our family for a name, with its link if not the usual one, or a statsmodels family."""
    if isinstance(family, Family):
        return family
    if isinstance(family, type):
        family = family()
    name = family
    if isinstance(name, str) and name.lower() == "probit" and link is None:
        name, link = "binomial", "probit"
    if hasattr(family, "link"):
        name, link = type(family).__name__, type(family.link).__name__.lower()
    for known in _FAMILIES:
        if known.name == str(name).lower() and link in (None, known.link):
            return known
    asked = repr(name) if link is None else f"{name} with the {link} link"
    raise ValueError(
        f"The family {asked} is not supported. Use 'gaussian', 'binomial', 'probit', 'poisson', "
        "'gamma' (log link) or 'cox'."
    )


def _normal_tail(margin: Floats) -> tuple[Floats, Floats]:
    """Return log Phi and phi / Phi."""
    from scipy.special import erfcx

    margin = np.minimum(margin, 30.0)
    scaled = erfcx(margin * -np.sqrt(0.5))
    return np.log(scaled / 2) - margin**2 / 2, np.sqrt(2 / np.pi) / scaled
