"""What is known of the measurement error, for the models that take ``errors=``.

A variable is named as the formula writes it, either a column (``"sbp"``) or a factor
(``"np.log(sbp - 50)"``), and the error is additive on that scale. A description that names further
readings applies the factor's transform to them, so their columns hold untransformed values. A list
of descriptions serves for different variables.

Each description but `Reference` and `Misclassified` takes `dist`, the law of the error:

``"normal"``
    The default.
``"laplace"``
    Independent Laplace errors.
``"multivariate_laplace"``
    The law of `multivariate_laplace`. Its components are dependent even when uncorrelated.
"""

from mepenal.errors.base import ErrorModel
from mepenal.errors.measured import Reference, Replicates, Resurvey, Validation
from mepenal.errors.misclassified import Misclassified
from mepenal.errors.stated import Attenuation, Berkson, Known, Reliability
from mepenal.laplace import multivariate_laplace

__all__ = [
    "Attenuation",
    "Berkson",
    "ErrorModel",
    "Known",
    "Misclassified",
    "Reference",
    "Reliability",
    "Replicates",
    "Resurvey",
    "Validation",
    "multivariate_laplace",
]
