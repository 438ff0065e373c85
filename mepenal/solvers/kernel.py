"""The compiled solver for a quadratic plus a penalty on the norms of blocks.

Every penalised fit ends here. A *score* is minus the gradient of the loss, and a *level* is a
block's own penalty level: zero leaves it free.
"""

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.dense import cholesky, cholesky_solve
from mepenal.linalg.runtime import compiled, inner

# The last two have solvers of their own.
ELASTIC, SCAD, MCP, BRIDGE, DANTZIG, SEQUENTIAL = range(6)

#: The blocks' bounds, levels and curvatures, the penalty's code and shape, and the blocks to move.
#: A curvature bounds the largest eigenvalue of a block of the Hessian.
Penalised = tuple[Ints, Floats, Floats, int, float, Ints]
#: The Hessian and the linear term, and the blocks' bounds, weights and curvatures.
QuadraticParts = tuple[Floats, Floats, Ints, Floats, Floats]
#: The Hessian, scores and coordinates, the blocks' bounds and levels, and the penalty.
State = tuple[Floats, Floats, Floats, Ints, Floats, int, float]

_MOST_SWEEPS, _SOLVED, _FAILED = 2000, 0, -1
# Control returns to Python after this many multiplications, so that Ctrl-C is heard.
_WORK_BETWEEN_PAUSES = 2e8
# A call from Python takes as long as so many multiplications, and a block's threshold as 50.
_CALL_WORK = 100_000


@compiled
def penalty_at(code: int, shape: float, level: float, t: float) -> tuple[float, float, float]:
    """Return the penalty and its first two derivatives at a positive norm."""
    if level == 0.0:
        return 0.0, 0.0, 0.0
    if code == ELASTIC:
        ridge = level * (1.0 - shape)
        return (level * shape + ridge * t / 2) * t, level * shape + ridge * t, ridge
    if code == BRIDGE:
        value = level * t**shape
        return value, shape * value / t, shape * (shape - 1.0) * value / (t * t)
    knot = level if code == SCAD else 0.0
    end = shape * level
    if t <= knot:
        return level * t, level, 0.0
    if t >= end:
        return level * (knot + end) / 2, 0.0, 0.0
    drop = level / (end - knot)
    return level * t - drop * (t - knot) * (t - knot) / 2, drop * (end - t), -drop


@compiled
def entry_score(code: int, shape: float, level: float, curvature: float) -> float:
    """Return the score above which a block leaves zero."""
    if code == ELASTIC:
        return level * shape
    if code == BRIDGE and 0.0 < level < np.inf:
        # Zero is always a local minimum, so a block enters when another beats it.
        t = (2 * level * (1.0 - shape) / curvature) ** (1.0 / (2.0 - shape))
        return curvature * t + level * shape * t ** (shape - 1.0)
    return level


@inner
def _shrink_bridge(code: int, shape: float, level: float, v: float, z: float, now: float) -> float:
    if now <= 0.0 and z <= entry_score(code, shape, level, v):
        return 0.0
    t = z / v
    for _ in range(50):
        _, slope, bend = penalty_at(code, shape, level, t)
        step = (v * t - z + slope) / (v + bend)
        if not (v + bend > 0.0 and step < t):
            return 0.0
        t -= step
        if step <= 1e-15 * t:
            break
    return t


@inner
def _shrink(code: int, shape: float, level: float, v: float, z: float, now: float) -> float:
    """Minimise ``v t^2 / 2 - z t + penalty(t)`` over t >= 0, descending from `now`."""
    if level == 0.0:
        return z / v
    if code == ELASTIC:
        return max(z - level * shape, 0.0) / (v + level * (1.0 - shape))
    if code == BRIDGE:
        return _shrink_bridge(code, shape, level, v, z, now)
    knot = level if code == SCAD else 0.0
    low, high = z - level <= v * knot, z >= v * shape * level
    if low == high:
        # The stationary point between the knots: the minimum, or else the crest between two.
        drop = level / (shape * level - knot)
        between = (z - level - drop * knot) / (v - drop)
        if not low:
            return between
        high = now > between
    return (z if high else max(z - level, 0.0)) / v


@inner
def _block_norm(values: Floats, start: int, stop: int) -> float:
    total = 0.0
    for j in range(start, stop):
        total += values[j] * values[j]
    return np.sqrt(total)


@inner
def _norm(values: Floats, start: int, stop: int) -> float:
    return abs(values[start]) if stop == start + 1 else _block_norm(values, start, stop)


@compiled
def total_penalty(coef: Floats, bounds: Ints, levels: Floats, code: int, shape: float) -> float:
    """Return the penalty summed over the blocks."""
    total = 0.0
    for g in range(len(levels)):
        t = _block_norm(coef, bounds[g], bounds[g + 1])
        if t > 0.0:
            total += penalty_at(code, shape, levels[g], t)[0]
    return total


@compiled
def violation(
    score: Floats,
    coef: Floats,
    bounds: Ints,
    levels: Floats,
    curvatures: Floats,
    code: int,
    shape: float,
    working: Ints,
) -> float:
    """Return by how much the worst of some blocks misses its optimality condition."""
    worst = 0.0
    for g in working:
        start, stop = bounds[g], bounds[g + 1]
        t = _norm(coef, start, stop)
        if t == 0.0:
            miss = _norm(score, start, stop) - entry_score(code, shape, levels[g], curvatures[g])
        else:
            pull = penalty_at(code, shape, levels[g], t)[1] / t
            miss = 0.0
            for j in range(start, stop):
                miss += (score[j] - pull * coef[j]) * (score[j] - pull * coef[j])
            miss = np.sqrt(miss)
        if miss > worst:
            worst = miss
        elif miss != miss:
            return np.inf
    return worst


@inner
def _block_target(
    score: Floats,
    coef: Floats,
    target: Floats,
    start: int,
    stop: int,
    code: int,
    shape: float,
    level: float,
    v: float,
) -> None:
    """Write to `target` the minimum over one block of several columns."""
    overlap = 0.0
    for j in range(start, stop):
        target[j] = v * coef[j] + score[j]
        overlap += target[j] * coef[j]
    z = _block_norm(target, start, stop)
    ratio = _shrink(code, shape, level, v, z, overlap / z) / z if z > 0.0 else 0.0
    for j in range(start, stop):
        target[j] *= ratio


@compiled
def _derivatives(
    state: State, least_bend: float, active: Ints, hessian: Floats, pull: Floats
) -> int:
    """Find the penalised Hessian and score of the blocks that are free or not zero; count them."""
    (gram, score, coef, bounds, levels, code, shape), size = state, 0
    for g in range(len(levels)):
        t, first = _block_norm(coef, bounds[g], bounds[g + 1]), size
        if levels[g] == 0.0 or t > 0.0:
            t = max(t, 1e-150)
            _, slope, bend = penalty_at(code, shape, levels[g], t)
            for j in range(bounds[g], bounds[g + 1]):
                active[size], pull[size] = j, score[j] - slope * coef[j] / t
                for b in range(size + 1):
                    radial = (coef[j] / t) * (coef[active[b]] / t) * (b >= first)
                    bent = max(bend, least_bend) * radial + slope / t * ((b == size) - radial)
                    hessian[size, b] = gram[j, active[b]] + bent
                hessian[size, size] += 1e-13 * gram[j, j]
                size += 1
    return size


@compiled
def _take_step(state: State, step: Floats, change: Floats, trial: Floats) -> float:
    """Fill `trial` from a step, cut short at the first zero; return the share taken, if any."""
    _, score, coef, bounds, levels, code, shape = state
    length, first_zero, gain, loss = 1.0, -1, 0.0, 0.0
    for g in range(len(levels)):
        j = bounds[g]
        single = bounds[g + 1] == j + 1
        if single and levels[g] > 0.0 and coef[j] * (coef[j] + length * step[j]) < 0.0:
            length, first_zero = -coef[j] / step[j], j
    for j in range(len(coef)):
        gain, loss = gain + score[j] * step[j], loss + change[j] * step[j] / 2
    before = total_penalty(coef, bounds, levels, code, shape)
    for _ in range(20):
        for j in range(len(coef)):
            trial[j] = 0.0 if j == first_zero else coef[j] + length * step[j]
        after = total_penalty(trial, bounds, levels, code, shape)
        if after - length * (gain - length * loss) <= before * (1.0 + 1e-14):
            return length
        length, first_zero = length / 2, -1
    return 0.0


def _newton_step(state: State) -> None:
    """Move the non-zero blocks together, which sweeps do slowly among correlated columns."""
    gram, score, coef = state[:3]
    active, hessian = np.empty(len(coef), np.int64), np.empty(gram.shape)
    step, trial = np.zeros((2, len(coef)))
    # If the penalty's concavity outweighs the loss, its tangent still gives a way down.
    for least_bend in (-np.inf, 0.0):
        size = _derivatives(state, least_bend, active, hessian, trial)
        if (factor := cholesky(hessian[:size, :size].T)) is not None:
            step[active[:size]] = found = cholesky_solve(factor, trial[:size])
            change = found @ gram.take(active[:size], axis=0)
            if length := _take_step(state, step, change, trial):
                coef[:], score[:] = trial, score - length * change
            return


def solve(gram: Floats, score: Floats, coef: Floats, model: Penalised, tolerance: float) -> bool:
    """Descend until the optimality conditions hold, updating `score` and `coef`."""
    bounds, levels, _, code, shape, _ = model
    target, sweep = np.empty(len(coef)), 0
    while (sweep := _descend(gram, score, coef, *model, tolerance, target, sweep)) > 0:
        _newton_step((gram, score, coef, bounds, levels, code, shape))
    return sweep == _SOLVED


@compiled
def _descend(
    gram: Floats,
    score: Floats,
    coef: Floats,
    bounds: Ints,
    levels: Floats,
    curvatures: Floats,
    code: int,
    shape: float,
    working: Ints,
    tolerance: float,
    target: Floats,
    resumed: int,
) -> int:
    """Sweep over some blocks. Return `_SOLVED`, `_FAILED`, or the sweep to resume at.

    That asks the caller for a Newton step, which would take seconds to compile.
    """
    patience, largest = 8 + len(working) // 6, 0.0
    cheap = _CALL_WORK // ((len(working) + 8) * (len(score) + 50))
    for sweep in range(resumed + (resumed == 0), _MOST_SWEEPS + 1):
        if sweep > resumed and (largest <= 4 * tolerance or sweep % patience == 0):
            miss = violation(score, coef, bounds, levels, curvatures, code, shape, working)
            if miss <= tolerance:
                return _SOLVED
        if not largest < 1e100:  # The quadratic is not convex, and the descent has run off.
            break
        if sweep > max(resumed, cheap) and sweep % patience == 0:
            return sweep
        largest = 0.0
        for g in working:
            start, stop, v = bounds[g], bounds[g + 1], curvatures[g]
            if stop == start + 1:
                z = v * coef[start] + score[start]
                now = coef[start] if z > 0.0 else -coef[start]
                target[start] = np.copysign(_shrink(code, shape, levels[g], v, abs(z), now), z)
            else:
                _block_target(score, coef, target, start, stop, code, shape, levels[g], v)
            for j in range(start, stop):
                change = target[j] - coef[j]
                if change != 0.0:
                    coef[j], largest = target[j], max(largest, v * abs(change))
                    for i in range(len(score)):
                        score[i] -= gram[j, i] * change
    return _FAILED


def follow(
    problem: QuadraticParts,
    code: int,
    shape: float,
    alphas: Floats,
    tolerances: Floats,
    most_columns: int,
    start: Floats,
) -> tuple[Floats, Floats, Flags]:
    """Solve at each level in turn from `start`; return the fits, gains and whether they converged.

    A gain is twice the fall in the loss from its value at zero. The last fit is the first that has
    more than `most_columns`, or that does not converge.
    """
    gram, linear, bounds, weights, _ = problem
    used, count, n_blocks = start.nonzero()[0], len(alphas), len(weights)
    score, coef, levels = linear - start[used] @ gram[used], start.copy(), np.empty(n_blocks)
    out = np.empty((count, len(start))), np.empty(count), np.empty(count, dtype=bool)
    work = score, coef, levels, np.empty(len(start)), *np.empty((2, n_blocks), np.int64)
    done = sweep = 0
    while done < count and sweep != _FAILED:
        if sweep:
            _newton_step((gram, score, coef, bounds, levels, code, shape))
        rest = alphas, tolerances, most_columns, done, sweep
        done, sweep = _follow(*problem, code, shape, *rest, *work, *out)
    return out[0][:done], out[1][:done], out[2][:done]


@compiled
def _follow(
    gram: Floats,
    linear: Floats,
    bounds: Ints,
    weights: Floats,
    curvatures: Floats,
    code: int,
    shape: float,
    alphas: Floats,
    tolerances: Floats,
    most_columns: int,
    first: int,
    sweep: int,
    score: Floats,
    coef: Floats,
    levels: Floats,
    target: Floats,
    tried: Ints,
    working: Ints,
    coefs: Floats,
    gains: Floats,
    converged: Flags,
) -> tuple[int, int]:
    """Return the number of levels solved, and the sweep to resume at; `_FAILED` ends the path."""
    work = 0.0
    for position in range(first, len(alphas)):
        tolerance, grown = tolerances[position], True
        # Each level begins with the non-zero blocks, so the path is the same wherever it resumes.
        for g in range(0 if sweep else len(weights)):
            levels[g] = alphas[position] * weights[g]
            tried[g] = weights[g] == 0.0 or _norm(coef, bounds[g], bounds[g + 1]) > 0.0
        while grown:
            count, grown = 0, False
            for g in range(len(weights)):
                working[count] = g
                count += tried[g]
            model = bounds, levels, curvatures, code, shape, working[:count]
            sweep = _descend(gram, score, coef, *model, tolerance, target, max(sweep, 0))
            if sweep > 0:
                return position, sweep
            for g in range(len(weights)):
                if not tried[g]:
                    entry = entry_score(code, shape, levels[g], curvatures[g])
                    if _norm(score, bounds[g], bounds[g + 1]) > entry + tolerance:
                        tried[g], grown = 1, True
        size, gain = 0, 0.0
        for j in range(len(coef)):
            coefs[position, j] = coef[j]
            size += coef[j] != 0.0
            gain += coef[j] * (linear[j] + score[j])
        gains[position], converged[position] = gain, sweep == _SOLVED
        work += 10.0 * size * len(coef)
        if size > most_columns or work > _WORK_BETWEEN_PAUSES or sweep:
            return position + 1, _FAILED if size > most_columns else sweep
    return len(alphas), _SOLVED
