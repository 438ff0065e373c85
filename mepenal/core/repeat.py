"""Seeded repetition in parallel, for simulations and the bootstrap."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Integral
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Enough batches to keep many workers busy, few enough that sending the task costs little.
_BATCHES_A_WORKER = 8


def repeat(
    task: Callable[[np.random.Generator], T],
    times: int,
    seed: int,
    n_jobs: int | None = None,
    progress: str | None = None,
) -> list[T]:
    """Call a task many times, each with a random stream of its own.

    Call ``i`` always gets the same stream, whatever the workers and however many calls there are.
    With `progress`, a bar of that title appears once the run has lasted two seconds.
    """
    from joblib import Parallel, delayed, effective_n_jobs
    from tqdm import tqdm

    if not isinstance(times, Integral) or times < 1:
        raise ValueError(f"The number of replications must be a positive integer, not {times!r}.")
    batches = _split(times, _BATCHES_A_WORKER * effective_n_jobs(n_jobs))
    parallel = Parallel(n_jobs, return_as="generator")
    results: list[T] = []
    with tqdm(total=times, desc=progress, disable=progress is None, delay=2, leave=False) as bar:
        for batch in parallel(delayed(_run_batch)(task, seed, calls) for calls in batches):
            results += batch
            bar.update(len(batch))
    return results


def _split(times: int, parts: int) -> Iterator[range]:
    size = -(-times // parts)
    return (range(start, min(start + size, times)) for start in range(0, times, size))


def _run_batch(task: Callable[[np.random.Generator], T], seed: int, calls: range) -> list[T]:
    streams = (np.random.SeedSequence(seed, spawn_key=(call,)) for call in calls)
    return [task(np.random.default_rng(stream)) for stream in streams]
