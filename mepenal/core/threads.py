"""How many threads BLAS may use during a fit."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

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
