"""The compiled solver for a quadratic plus a penalty on the norms of blocks.

Every penalised fit ends here. A *score* is minus the gradient of the loss, and a *level* is a
block's own penalty level: zero leaves it free.
"""

import numpy as np

from mepenal.linalg.arrays import Flags, Floats, Ints
from mepenal.linalg.runtime import compiled, inlined

# The last two have solvers of their own.
ELASTIC, SCAD, MCP, BRIDGE, DANTZIG, SEQUENTIAL = range(6)

_MOST_SWEEPS = 2000
# Control returns to Python after this many multiplications, so that Ctrl-C is heard.
_WORK_BETWEEN_PAUSES = 2e8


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


@compiled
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


@inlined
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


@compiled
def _block_norm(values: Floats, start: int, stop: int) -> float:
    total = 0.0
    for j in range(start, stop):
        total += values[j] * values[j]
    return np.sqrt(total)


@inlined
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


@compiled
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
def _cholesky_solve(matrix: Floats, vector: Floats) -> bool:
    """Overwrite both arguments, `vector` with the solution; False unless positive definite."""
    size = len(vector)
    for i in range(size):
        for j in range(i + 1):
            total = matrix[i, j]
            for k in range(j):
                total -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = total / matrix[j, j]
                vector[i] -= matrix[i, j] * vector[j]
            elif total > 0.0:
                matrix[i, i] = np.sqrt(total)
                vector[i] /= matrix[i, i]
            else:
                return False
    for i in range(size - 1, -1, -1):
        vector[i] /= matrix[i, i]
        for j in range(i):
            vector[j] -= matrix[i, j] * vector[i]
    return True


@compiled
def _newton_step(
    gram: Floats, score: Floats, coef: Floats, bounds: Ints, levels: Floats, code: int, shape: float
) -> None:
    """Move the non-zero blocks together, which sweeps do slowly among correlated columns."""
    active, block = np.empty(len(coef), np.int64), np.empty(len(coef), np.int64)
    size = 0
    for g in range(len(levels)):
        if levels[g] == 0.0 or _block_norm(coef, bounds[g], bounds[g + 1]) > 0.0:
            for j in range(bounds[g], bounds[g + 1]):
                active[size], block[size] = j, g
                size += 1
    hessian, step = np.empty((size, size)), np.empty(size)
    solved = False
    # If the penalty's concavity outweighs the loss, its tangent still gives a way down.
    for least_bend in (-np.inf, 0.0):
        for a in range(size):
            j, g = active[a], block[a]
            t = max(_block_norm(coef, bounds[g], bounds[g + 1]), 1e-150)
            _, slope, bend = penalty_at(code, shape, levels[g], t)
            step[a] = score[j] - slope * coef[j] / t
            for b in range(a + 1):
                hessian[a, b] = gram[j, active[b]]
                if block[b] == g:
                    radial = (coef[j] / t) * (coef[active[b]] / t)
                    across = (1.0 if a == b else 0.0) - radial
                    hessian[a, b] += max(bend, least_bend) * radial + slope / t * across
            hessian[a, a] += 1e-13 * gram[j, j]
        solved = _cholesky_solve(hessian, step)
        if solved:
            break
    if not solved:
        return
    length, first_zero, gain, loss = 1.0, -1, 0.0, 0.0
    for a in range(size):
        j, g = active[a], block[a]
        single = bounds[g + 1] == bounds[g] + 1
        if single and levels[g] > 0.0 and coef[j] * (coef[j] + length * step[a]) < 0.0:
            length, first_zero = -coef[j] / step[a], j
        gain += score[j] * step[a]
        for b in range(size):
            loss += step[a] * gram[j, active[b]] * step[b] / 2
    before = total_penalty(coef, bounds, levels, code, shape)
    trial = np.zeros(len(coef))
    for _ in range(20):
        for a in range(size):
            j = active[a]
            trial[j] = 0.0 if j == first_zero else coef[j] + length * step[a]
        after = total_penalty(trial, bounds, levels, code, shape)
        if after - length * (gain - length * loss) <= before * (1.0 + 1e-14):
            for j in range(len(coef)):
                change, coef[j] = trial[j] - coef[j], trial[j]
                for i in range(len(coef) if change != 0.0 else 0):
                    score[i] -= gram[j, i] * change
            return
        length, first_zero = length / 2, -1


@compiled
def solve(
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
) -> bool:
    """Descend by some blocks until the optimality conditions hold, updating `score` and `coef`.

    `curvatures` bounds the largest eigenvalue of each block of `gram`.
    """
    target, size = np.empty(len(coef)), len(coef)
    patience, largest = 8 + len(working) // 6, 0.0
    for sweep in range(1, _MOST_SWEEPS + 1):
        settled = largest <= 4 * tolerance or sweep % patience == 0
        if (
            settled
            and violation(score, coef, bounds, levels, curvatures, code, shape, working)
            <= tolerance
        ):
            return True
        if sweep % patience == 0:
            _newton_step(gram, score, coef, bounds, levels, code, shape)
        if not largest < 1e100:  # The quadratic is not convex, and the descent has run off.
            break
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
                    for i in range(size):
                        score[i] -= gram[j, i] * change
    return False


@compiled
def follow(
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
    start: Floats,
    coefs: Floats,
    gains: Floats,
    converged: Flags,
) -> tuple[int, bool]:
    """Solve at each level in turn from `start`, filling `coefs`, `gains` and `converged`.

    A gain is twice the fall in the loss from its value at zero. Returns the number of levels
    solved, and whether the last has more than `most_columns`. It also stops at a fit that
    does not converge, and now and then to rest.
    """
    width, n_blocks = len(start), len(weights)
    coef, score, levels = np.empty(width), np.empty(width), np.empty(n_blocks)
    tried, working = np.zeros(n_blocks, np.int64), np.empty(n_blocks, np.int64)
    for i in range(width):
        coef[i], score[i] = start[i], linear[i]
    for j in range(width):
        for i in range(width if coef[j] != 0.0 else 0):
            score[i] -= gram[j, i] * coef[j]
    work = 0.0
    for position in range(len(alphas)):
        tolerance, solved, grown = tolerances[position], False, True
        # Each level begins with the non-zero blocks, so the path is the same wherever it resumes.
        for g in range(n_blocks):
            levels[g] = alphas[position] * weights[g]
            tried[g] = weights[g] == 0.0 or _norm(coef, bounds[g], bounds[g + 1]) > 0.0
        while grown:
            count, grown = 0, False
            for g in range(n_blocks):
                working[count] = g
                count += tried[g]
            solved = solve(
                gram,
                score,
                coef,
                bounds,
                levels,
                curvatures,
                code,
                shape,
                working[:count],
                tolerance,
            )
            for g in range(n_blocks):
                if not tried[g]:
                    entry = entry_score(code, shape, levels[g], curvatures[g])
                    if _norm(score, bounds[g], bounds[g + 1]) > entry + tolerance:
                        tried[g], grown = 1, True
        size, gain = 0, 0.0
        for j in range(width):
            coefs[position, j] = coef[j]
            size += coef[j] != 0.0
            gain += coef[j] * (linear[j] + score[j])
        gains[position], converged[position] = gain, solved
        work += 10.0 * size * width
        if size > most_columns or work > _WORK_BETWEEN_PAUSES or not solved:
            return position + 1, size > most_columns
    return len(alphas), False
