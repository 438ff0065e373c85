"""The compiled solver for a quadratic plus a penalty on the norms of blocks.

Every penalised fit ends here. A *score* is minus the gradient of the loss, and a *level* is a
block's own penalty level: zero leaves it free.
"""

import numpy as np

from mepenal.core.arrays import Flags, Floats, Ints
from mepenal.core.compiled import compiled

# The last two have solvers of their own.
ELASTIC, SCAD, MCP, BRIDGE, DANTZIG, SEQUENTIAL = range(6)
FINISHED, TOO_LARGE, NEEDS_ROWS, PAUSED = range(4)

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
def _shrink(code: int, shape: float, level: float, v: float, z: float, now: float) -> float:
    """Minimise ``v t^2 / 2 - z t + penalty(t)`` over t >= 0, descending from `now`."""
    if level == 0.0:
        return z / v
    if code == ELASTIC:
        return max(z - level * shape, 0.0) / (v + level * (1.0 - shape))
    if code == BRIDGE:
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
    knot = level if code == SCAD else 0.0
    drop = level / (shape * level - knot)
    between = (z - level - drop * knot) / (v - drop)
    low, high = z - level <= v * knot, z >= v * shape * level
    if high and (not low or now > between):
        return z / v
    return max(z - level, 0.0) / v if low else between


@compiled
def _norm(values: Floats, start: int, stop: int) -> float:
    if stop == start + 1:
        return abs(values[start])
    total = 0.0
    for j in range(start, stop):
        total += values[j] * values[j]
    return np.sqrt(total)


@compiled
def total_penalty(coef: Floats, bounds: Ints, levels: Floats, code: int, shape: float) -> float:
    """Return the penalty summed over the blocks."""
    total = 0.0
    for g in range(len(levels)):
        t = _norm(coef, bounds[g], bounds[g + 1])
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
) -> float:
    """Return by how much the worst block misses its optimality condition."""
    worst = 0.0
    for g in range(len(levels)):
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
def _move(gram: Floats, score: Floats, coef: Floats, j: int, value: float) -> None:
    change = value - coef[j]
    if change != 0.0:
        coef[j] = value
        for i in range(len(score)):
            score[i] -= gram[j, i] * change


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
        if levels[g] == 0.0 or _norm(coef, bounds[g], bounds[g + 1]) > 0.0:
            for j in range(bounds[g], bounds[g + 1]):
                active[size], block[size] = j, g
                size += 1
    hessian, step = np.empty((size, size)), np.empty(size)
    solved = False
    # If the penalty's concavity outweighs the loss, its tangent still gives a way down.
    for least_bend in (-np.inf, 0.0):
        for a in range(size):
            j, g = active[a], block[a]
            t = max(_norm(coef, bounds[g], bounds[g + 1]), 1e-150)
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
            for a in range(size):
                _move(gram, score, coef, active[a], trial[active[a]])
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
    tolerance: float,
) -> bool:
    """Descend by blocks until the optimality conditions hold, updating `score` and `coef`.

    `curvatures` bounds the largest eigenvalue of each block of `gram`.
    """
    target = np.empty(len(coef))
    patience = 8 + len(coef) // 6
    for sweep in range(1, _MOST_SWEEPS + 1):
        if violation(score, coef, bounds, levels, curvatures, code, shape) <= tolerance:
            return True
        if sweep % patience == 0:
            _newton_step(gram, score, coef, bounds, levels, code, shape)
        for g in range(len(levels)):
            start, stop, v = bounds[g], bounds[g + 1], curvatures[g]
            overlap = 0.0
            for j in range(start, stop):
                target[j] = v * coef[j] + score[j]
                overlap += target[j] * coef[j]
            z = _norm(target, start, stop)
            ratio = _shrink(code, shape, levels[g], v, z, overlap / z) / z if z > 0.0 else 0.0
            for j in range(start, stop):
                _move(gram, score, coef, j, ratio * target[j])
    return False


@compiled
def follow(
    rows: Floats,
    slots: Ints,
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
    working: Flags,
    score: Floats,
    coefs: Floats,
    gains: Floats,
    converged: Flags,
    coef: Floats,
) -> tuple[int, int]:
    """Solve at each level from ``alphas[first]`` on, filling `coefs`, `gains` and `converged`.

    A gain is twice the fall in the loss from its value at zero.

    Row j of the Gram matrix is ``rows[slots[j]]``; a negative slot is a row not yet computed.
    `coef` is the warm start, and `working` marks the blocks to try first. Returns the next
    level's position, and why it stopped there.
    """
    width, n_blocks = len(coef), len(weights)
    columns, local_bounds = np.empty(width, np.int64), np.zeros(n_blocks + 1, np.int64)
    blocks, levels, steepness = np.empty(n_blocks, np.int64), np.empty(n_blocks), np.empty(n_blocks)
    local_score, local_coef, gram = np.empty(width), np.empty(width), np.empty((0, 0))
    size = count = 0
    position, changed, work = first, True, 0.0
    while position < len(alphas):
        alpha, tolerance = alphas[position], tolerances[position]
        if changed:
            size = count = 0
            for g in range(n_blocks):
                if working[g]:
                    for j in range(bounds[g], bounds[g + 1]):
                        if slots[j] < 0:
                            return position, NEEDS_ROWS
                        columns[size] = j
                        size += 1
                    blocks[count], steepness[count] = g, curvatures[g]
                    count += 1
                    local_bounds[count] = size
            gram = np.empty((size, size))
            for a in range(size):
                for b in range(size):
                    gram[a, b] = rows[slots[columns[a]], columns[b]]
        for a in range(size):
            local_score[a], local_coef[a] = score[columns[a]], coef[columns[a]]
        for g in range(count):
            levels[g] = alpha * weights[blocks[g]]
        solved = solve(
            gram,
            local_score[:size],
            local_coef[:size],
            local_bounds[: count + 1],
            levels[:count],
            steepness[:count],
            code,
            shape,
            tolerance,
        )
        moved = False
        for a in range(size):
            moved = moved or local_coef[a] != coef[columns[a]]
            coef[columns[a]] = local_coef[a]
        if moved:
            for i in range(width):
                score[i] = linear[i]
            for a in range(size):
                slot, value = slots[columns[a]], local_coef[a]
                if value != 0.0:
                    for i in range(width):
                        score[i] -= rows[slot, i] * value
        changed = False
        for g in range(n_blocks):
            if not working[g]:
                entry = entry_score(code, shape, alpha * weights[g], curvatures[g])
                if _norm(score, bounds[g], bounds[g + 1]) > entry + tolerance:
                    working[g] = changed = True
        if not changed:
            gains[position] = 0.0
            for a in range(size):
                coefs[position, columns[a]] = local_coef[a]
                gains[position] += local_coef[a] * (linear[columns[a]] + score[columns[a]])
            converged[position] = solved
            # Forgetting the zero blocks makes the path the same wherever it is resumed.
            n_nonzero = 0
            for g in range(count):
                start, stop = local_bounds[g], local_bounds[g + 1]
                if weights[blocks[g]] == 0.0 or _norm(local_coef, start, stop) > 0.0:
                    n_nonzero += stop - start
                else:
                    working[blocks[g]], changed = False, True
            position += 1
            work += size * (width + 10.0 * size) + (0.0 if solved else np.inf)
            if n_nonzero > most_columns:
                return position, TOO_LARGE
            if work > _WORK_BETWEEN_PAUSES:
                return position, PAUSED
    return position, FINISHED
