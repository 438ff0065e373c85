"""Penalties, for the ``penalty`` argument of ``fit``.

A fit minimises ``loss / n + sum(p(t))``, where ``t`` is the size of a standardised coefficient,
or the norm of a term's coefficients in orthonormal coordinates.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import ClassVar

from mepenal.solvers import kernel

__all__ = [
    "MCP",
    "SCAD",
    "AdaptiveLasso",
    "Bridge",
    "Dantzig",
    "ElasticNet",
    "Lasso",
    "Penalty",
    "Ridge",
    "SequentialLasso",
]


@dataclass(frozen=True)
class Penalty:
    """The keywords that every penalty takes.

    Parameters
    ----------
    weights : mapping, optional
        A multiplier of the penalty level for each term named. The others have 1, and 0 leaves
        a term free.
    groups : sequence of sequence of str, optional
        Sets of terms that enter or leave together.
    hierarchy : bool, default True
        Whether an interaction or a power brings its lower-order terms with it. Selection then
        does not depend on where a variable's zero lies.
    """

    _: KW_ONLY
    weights: Mapping[str, float] = field(default_factory=dict)
    groups: Sequence[Sequence[str]] = ()
    hierarchy: bool = True

    label: ClassVar[str]
    code: ClassVar[int] = kernel.ELASTIC
    adaptive: ClassVar[bool] = False

    @property
    def shape(self) -> float:
        """The penalty's own constant."""
        return 1.0

    @property
    def selects(self) -> bool:
        """Whether it can set a coefficient to zero."""
        return self.shape > 0

    def __str__(self) -> str:
        own = [f"{f.name}={getattr(self, f.name):g}" for f in fields(self) if not f.kw_only]
        return f"{self.label} ({', '.join(own)})" if own else self.label


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


@dataclass(frozen=True)
class SCAD(Penalty):
    """The smoothly clipped absolute deviation of Fan and Li (2001).

    Its slope is ``alpha`` up to ``t = alpha``, and falls linearly to zero at ``a * alpha``.

    Parameters
    ----------
    a : float, default 3.7
        Above 2.
    weights, groups, hierarchy
        See `Penalty`.
    """

    a: float = 3.7
    label, code = "SCAD", kernel.SCAD

    def __post_init__(self) -> None:
        _require(2 < self.a < math.inf, f"SCAD needs a finite a above 2, not {self.a}.")

    @property
    def shape(self) -> float:
        return float(self.a)


@dataclass(frozen=True)
class MCP(Penalty):
    """The minimax concave penalty of Zhang (2010), with slope ``max(alpha - t / a, 0)``.

    Parameters
    ----------
    a : float, default 3
        Above 1.
    weights, groups, hierarchy
        See `Penalty`.
    """

    a: float = 3.0
    label, code = "MCP", kernel.MCP

    def __post_init__(self) -> None:
        _require(1 < self.a < math.inf, f"MCP needs a finite a above 1, not {self.a}.")

    @property
    def shape(self) -> float:
        return float(self.a)


@dataclass(frozen=True)
class Lasso(Penalty):
    """The lasso, ``alpha * t``; the group lasso for terms with several columns.

    Parameters
    ----------
    weights, groups, hierarchy
        See `Penalty`.
    """

    label = "lasso"


@dataclass(frozen=True)
class AdaptiveLasso(Penalty):
    """The adaptive lasso of Zou (2006), ``alpha * t / abs(pilot)``.

    The pilot is the model's unpenalised fit. Among many columns, or where that fit does not
    exist, it is the lasso with about ``n / log n`` columns, and what that drops stays out.

    Parameters
    ----------
    weights, groups, hierarchy
        See `Penalty`.
    """

    label, adaptive = "adaptive lasso", True


@dataclass(frozen=True)
class ElasticNet(Penalty):
    """The elastic net, ``alpha * (l1_ratio * t + (1 - l1_ratio) * t**2 / 2)``.

    Parameters
    ----------
    l1_ratio : float, default 0.5
        From 0, which is ridge, to 1, which is the lasso.
    weights, groups, hierarchy
        See `Penalty`.
    """

    l1_ratio: float = 0.5
    label = "elastic net"

    def __post_init__(self) -> None:
        _require(0 <= self.l1_ratio <= 1, f"l1_ratio must lie in [0, 1], not {self.l1_ratio}.")

    @property
    def shape(self) -> float:
        return float(self.l1_ratio)


@dataclass(frozen=True)
class Ridge(Penalty):
    """Ridge, ``alpha * t**2 / 2``. It shrinks every term and drops none.

    Parameters
    ----------
    weights, groups, hierarchy
        See `Penalty`.
    """

    label = "ridge"

    @property
    def shape(self) -> float:
        return 0.0


@dataclass(frozen=True)
class Bridge(Penalty):
    """The bridge penalty, ``alpha * t**q``.

    Parameters
    ----------
    q : float, default 0.5
        Between 0 and 1.
    weights, groups, hierarchy
        See `Penalty`.
    """

    q: float = 0.5
    label, code = "bridge", kernel.BRIDGE

    def __post_init__(self) -> None:
        _require(
            0 < self.q < 1,
            f"Bridge needs q between 0 and 1, not {self.q}; for 1 use Lasso, and for 2 Ridge.",
        )

    @property
    def shape(self) -> float:
        return float(self.q)


@dataclass(frozen=True)
class Dantzig(Penalty):
    """The Dantzig selector of Candes and Tao (2007), for Gaussian outcomes.

    It minimises the sum of ``t`` while no gradient exceeds ``alpha`` in size. Penalised terms
    must be single columns.

    Parameters
    ----------
    weights, hierarchy
        See `Penalty`.
    """

    label, code = "Dantzig selector", kernel.DANTZIG


@dataclass(frozen=True)
class SequentialLasso(Penalty):
    """The sequential lasso of Luo and Chen (2014), for Gaussian outcomes.

    Each step adds the term most correlated with the least-squares residual. The criterion
    chooses the number of steps, so there is no ``alpha`` to set.

    Parameters
    ----------
    weights, groups, hierarchy
        See `Penalty`.
    """

    label, code = "sequential lasso", kernel.SEQUENTIAL


BY_NAME: Mapping[str, Penalty] = {
    "scad": SCAD(),
    "mcp": MCP(),
    "lasso": Lasso(),
    "adaptive_lasso": AdaptiveLasso(),
    "elastic_net": ElasticNet(),
    "ridge": Ridge(),
    "bridge": Bridge(),
    "dantzig": Dantzig(),
    "sequential_lasso": SequentialLasso(),
}
