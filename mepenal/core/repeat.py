"""Seeded repetition in parallel, for simulations and the bootstrap."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# The progress bar moves after each round. Few rounds keep the cost of sending the task small.
_ROUNDS = 8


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
    from joblib import Parallel, delayed, effective_n_jobs, wrap_non_picklable_objects
    from tqdm import tqdm

    if not isinstance(times, Integral) or times < 1:
        raise ValueError(f"The number of replications must be a positive integer, not {times!r}.")
    workers = effective_n_jobs(n_jobs)
    size = -(-times // (_ROUNDS * workers))
    batches = [range(times)[start : start + size] for start in range(0, times, size)]
    # Some backends cannot yield results as they come, and some cannot send a lambda by themselves.
    task = wrap_non_picklable_objects(task, keep_wrapper=False)
    results: list[T] = []
    bar = tqdm(total=times, desc=progress, disable=progress is None, delay=2, leave=False)
    with Parallel(n_jobs) as parallel, bar:
        for first in range(0, len(batches), workers):
            jobs = batches[first : first + workers]
            for batch in parallel(delayed(_run_batch)(task, seed, calls) for calls in jobs):
                results += batch
                bar.update(len(batch))
    return results


def _run_batch(task: Callable[[np.random.Generator], T], seed: int, calls: range) -> list[T]:
    streams = (np.random.SeedSequence(seed, spawn_key=(call,)) for call in calls)
    return [task(np.random.default_rng(stream)) for stream in streams]
