"""Compilation by numba, BLAS's threads, and seeded repetition in parallel."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from numbers import Integral
from typing import Any

import numba
import numpy as np

# NaN and inf keep their meaning; sums may be reordered, so that they vectorise.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}
_INNER: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, and cache it on disk where that is possible.

    The cache does not notice edits in other files, so keep a function with those it calls.
    """
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the install nor the home folder is writable.
        return numba.njit(**_OPTIONS)(function)


def inner(function: Callable[..., Any]) -> Any:
    """Compile a step that only compiled code calls, and so needs no wrapper for Python."""
    return numba.njit(**_INNER)(function)


# BLAS keeps to one thread by itself among fewer numbers than this.
_FEW_CELLS = 2**13
# From so many rows and columns on, the products are long enough to repay its threads.
_MANY_COLUMNS = 1000


def blas_threads(nobs: int, width: int) -> AbstractContextManager[Any]:
    """Return a context that holds BLAS to one thread, unless the problem is very large.

    NumPy's and SciPy's wheels each bring a pool of threads that spin between calls. A fit goes
    back and forth between the two, and takes up to five times as long as on one thread. The limit
    holds for the whole process, so only the main thread sets it.
    """
    harmless = nobs * width < _FEW_CELLS or min(nobs, width) >= _MANY_COLUMNS
    if harmless or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    return _libraries().limit(limits=1)


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


# The progress bar moves after each round. Few rounds keep the cost of sending the task small.
_ROUNDS = 8


def repeat[T](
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


def _run_batch[T](task: Callable[[np.random.Generator], T], seed: int, calls: range) -> list[T]:
    streams = (np.random.SeedSequence(seed, spawn_key=(call,)) for call in calls)
    return [task(np.random.default_rng(stream)) for stream in streams]
