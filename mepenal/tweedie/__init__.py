"""Conditional expectations of a variable, given a reading of it with normal or Laplace error.

With ``Z = X + U`` and U independent of X, each class gives ``E[m(X) | Z = z]`` through the same
four methods: ``mean``, ``power``, ``exponential`` and ``expectation``. The classes differ in where
the distribution of X comes from.

Examples
--------
>>> from scipy import stats
>>> from mepenal import tweedie
>>> given = tweedie.KnownDensity(stats.norm(), var=0.5, dist="laplace")
>>> print(f"{given.mean(0.7):.6f} {given.exponential(0.7):.6f}")
0.517345 1.912511
"""

from mepenal.tweedie.density import KnownDensity
from mepenal.tweedie.kernel import KernelEstimate
from mepenal.tweedie.mixture import NormalMixture

__all__ = ["KernelEstimate", "KnownDensity", "NormalMixture"]
