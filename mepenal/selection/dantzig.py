"""The Dantzig selector, by the dual simplex method.

The level moves only the constraints of its linear programme, so each level starts a few pivots
from the last. SciPy's solvers cannot be started there.
"""

import numpy as np

from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.dense import invert
from mepenal.selection.loss import Loss, Minima, Shrinkage
from mepenal.selection.quadratic import Quadratic

_SLACK, _LEAST_PIVOT = 1e-10, 1e-9
_MOST_PIVOTS = 5000


def trace_dantzig(loss: Loss, shrinkage: Shrinkage, alphas: Floats, most_columns: int) -> Minima:
    """Solve at each level in turn, up to the first fit with more than `most_columns`."""
    assert isinstance(loss, Quadratic)
    blocks = loss.basis.blocks
    if (blocks.terms.sizes[shrinkage.weights > 0] > 1).any():
        raise ValueError(
            "The Dantzig selector has no form for terms with several columns, such as factors, "
            "splines and groups. Put them in keep=, or use penalty='lasso'."
        )
    vertex, steps = _Vertex(loss, blocks.spread_over(shrinkage.weights)), []
    for alpha in alphas.tolist():
        solved = vertex.solve(alpha)
        steps.append((vertex.coef, loss.total - vertex.coef @ (loss.linear + vertex.score), solved))
        if not solved or np.count_nonzero(vertex.coef) > most_columns:
            break
    coefs, squares, converged = map(np.array, zip(*steps, strict=True))
    return Minima(coefs, loss.deviances(squares), converged)


class _Vertex:
    """As many non-zero coordinates as scores at their bound, each with its sign.

    Free coordinates are always among both, with a sign of zero.
    """

    coef: Floats
    score: Floats

    def __init__(self, loss: Quadratic, weights: Floats) -> None:
        self.loss, self.weights = loss, weights
        self.moving = dict.fromkeys((weights == 0).nonzero()[0].tolist(), 0.0)
        self.tight = self.moving.copy()
        self._known_rows: dict[int, Floats] = {}

    def solve(self, alpha: float) -> bool:
        """Pivot until no score passes its bound and no coordinate has the wrong sign."""
        linear, bounds = self.loss.linear, alpha * self.weights
        slack = _SLACK * np.abs(linear).max()
        self.coef, self.score = np.zeros(len(linear)), linear
        for _ in range(_MOST_PIVOTS):
            (moving, signs), (tight, sides) = _arrays(self.moving), _arrays(self.tight)
            rows = self._rows(moving)
            if (inverse := invert(rows[:, tight])) is None:
                break
            values = (linear[tight] - bounds[tight] * sides) @ inverse
            self.coef[:], self.score = 0.0, linear - values @ rows
            self.coef[moving] = np.where(np.abs(values) > slack, values, 0.0)
            excess = np.abs(self.score) - bounds
            excess[tight] = 0.0
            misses = np.concatenate([excess, -signs * values])
            if misses[worst := int(misses.argmax())] <= slack:
                return True
            dual = inverse @ (self.weights[moving] * signs)
            if worst < len(linear):
                self.tight[worst] = side = np.sign(self.score[worst])
                dual, step = np.append(dual, 0.0), side * np.append(-inverse @ rows[:, worst], 1.0)
            else:
                place = worst - len(linear)
                step = -self.moving.pop(moving[place]) * inverse[:, place]
            if not self._advance(dual, step):
                break
        return False

    def _advance(self, dual: Floats, step: Floats) -> bool:
        """Move the multipliers until one vanishes or a coordinate becomes worth its cost."""
        tight, sides = _arrays(self.tight)
        worth, rate = np.array([dual, step]) @ self._rows(tight)
        rate[list(self.moving)] = 0.0
        rates = np.concatenate([np.abs(rate), -sides * step])
        room = np.concatenate([self.weights - np.sign(rate) * worth, sides * dual])
        usable = (rates > _LEAST_PIVOT * np.abs(step).max()).nonzero()[0]
        if not len(usable):
            return False
        first = int(usable[(room[usable] / rates[usable]).argmin()])
        if first < len(rate):
            self.moving[first] = np.sign(rate[first])
        else:
            del self.tight[tight[first - len(rate)]]
        return True

    def _rows(self, coordinates: Ints) -> Floats:
        """Return some rows of the Gram matrix, each of which is computed once."""
        known, wanted = self._known_rows, coordinates.tolist()
        if new := [j for j in wanted if j not in known]:
            units = self.loss.basis.units(np.array(new))
            known.update(zip(new, self.loss.gram.times(units), strict=True))
        return np.array([known[j] for j in wanted]).reshape(-1, len(self.weights))


def _arrays(signs: dict[int, float]) -> tuple[Ints, Floats]:
    return np.array(list(signs), dtype=int), np.array(list(signs.values()))
